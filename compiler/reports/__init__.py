"""A model's profile, and the forms that it is shown in."""
