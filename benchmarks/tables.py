"""Results as Markdown."""


def print_table(title, rows):
    """Each row maps the titles of columns to its cells, and may lack some."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(row.get(column, '') for column in columns)} |", flush=True)
