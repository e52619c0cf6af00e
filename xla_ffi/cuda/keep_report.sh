#!/bin/sh
# Runs nvcc, and keeps what ptxas says about each kernel in OBJECT.ptxas instead of printing it.
for argument; do
  [ "$previous" = -o ] && report=$argument.ptxas
  previous=$argument
done
"$@" 2>"$report"
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$report" >&2
exit $status
