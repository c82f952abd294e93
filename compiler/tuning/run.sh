#!/bin/sh
# Measures the candidates that opsetc exported into this folder, and writes the folder `results` beside this script.
#
#   sh run.sh [COMMAND...]     COMMAND goes before the runner, as in: sh run.sh taskset -c 4-7
#
# Run it again after an interruption, and it carries on. It needs room for two libraries in $TMPDIR, or else /tmp.
export_id=@EXPORT@ last=@LAST@

fail() {
  echo "error: $*" >&2
  exit 1
}

@ASSEMBLE@
work=$(mktemp -d) && work=$(cd -- "$work" && pwd) || fail "cannot make a temporary folder; set TMPDIR"
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT PIPE TERM
unset CDPATH
cd -- "$(dirname -- "$0")/data" || fail "copy the whole folder"
results=../results
mkdir -p $results || fail "cannot write the results here"
if [ -s $results/manifest.json ] && ! grep -q $export_id $results/manifest.json; then
  fail "the folder \`results\` belongs to another export; move it away"
fi
cp ../manifest.json $results/draft && mv $results/draft $results/manifest.json || fail "cannot write the results here"
cp runner "$work" && chmod +x "$work/runner" && assemble inputs.recipe "$work/inputs" && assemble 0.recipe "$work/0.so" ||
  fail "cannot unpack into $work; set TMPDIR"

# Library 0 is the untuned model. It always runs, which shows that the device can, and how long a candidate may take.
number=0 seconds=0
while [ $number -le $last ]; do
  if [ $number = 0 ] || [ ! -s $results/$number.result ]; then
    cat "$work/inputs" $number.requests > "$work/requests" || fail "cannot unpack into $work; set TMPDIR"
    [ $number = 0 ] || assemble $number.recipe "$work/1.so" || fail "cannot unpack into $work; set TMPDIR"
    start=$(date +%s)
    if [ $number = 0 ]; then
      "$@" "$work/runner" @PREFIX@ @THREADS@ 0 "$work/0.so"
    else
      "$@" "$work/runner" @PREFIX@ @THREADS@ $seconds "$work/0.so" "$work/1.so"
    fi < "$work/requests" > "$work/replies"
    status=$?
    if [ $number = 0 ]; then
      [ $status = 0 ] || fail "the untuned model does not run here (status $status; is the target this device's?)"
      seconds=$((20 + 10 * ($(date +%s) - start)))
    fi
    { echo "$export_id $(uname -m)" && cat "$work/replies"; } > $results/draft &&
      mv $results/draft $results/$number.result || fail "cannot write the results here"
    [ $status = 0 ] && outcome=measured || outcome="failed with status $status"
    echo "$number of $last: $outcome"
  fi
  number=$((number + 1))
done
echo "done: take the folder \`results\` to \`opsetc tune --import\`"
