# What the commands in the docs stand for while docs.py runs them.

# The flags must parse, and nothing else happens.
parses() { command "$@" --help >/dev/null; }

# The help of the Python script $1 must name each flag that follows.
has_flags() {
  local help word
  help=$(command python3 "$1" --help)
  for word in "${@:2}"; do [[ $word != --* || $help == *"$word"* ]] || return; done
}

# Runs the binary $1 for two steps at most. What needs a GPU, a server, a download or an upload only has to parse.
briefly() {
  case " $* " in
    *" cuda"[:\ ]* | *FOLDER* | *" --report-to "* | *" --push-to-hub "* | *"/rollgraph push "* | *"/rollgraph serve "*) parses "$@"; return ;;
    *" check "*) ;;
    *://* | *" openai/"* | *" a.parquet,"*) parses "$@"; return ;;
  esac
  local words=() previous= word steps=2
  # A branch counts the steps of the run that it starts from.
  [[ " $* " == *" --from "* ]] && steps=4
  for word; do
    [[ $previous =~ ^--(steps|eval-every)$ && $word =~ ^[0-9]+$ ]] && word=$steps
    words+=("$word") previous=$word
  done
  [[ ${2-} == run && " $* " != *" --steps"[\ =]* ]] && words+=(--steps 2)
  [[ " $* " == *" --eval-data "* && " $* " != *" --eval-every "* ]] && words+=(--eval-every 2)
  # Each of its turns sleeps.
  [[ " $* " == *long_tail.toml* ]] && words+=(--set max_turns=1)
  command "${words[@]}"
}

# Everything is built already, and other stages test and install it.
cargo() {
  case "$*" in
    "run --release -- "*) rollgraph "${@:4}" ;;
    "run --release --example "*" -- "*) briefly "$BINARIES/examples/$4" "${@:6}" ;;
    "test "*" -- "*) parses cargo test ;;
    *) parses cargo "$@" ;;
  esac
}

# Another stage runs a job under mpirun.
mpirun() {
  while [[ $1 != rollgraph ]]; do shift; done
  parses "$@"
}

# `.ci/cluster` runs jobs under Ray. Here the launcher and the binary only parse their flags.
python() {
  [[ " $* " == " -m rollgraph.ray "* ]] || { command python "$@"; return; }
  command python -c 'import sys, rollgraph.ray; rollgraph.ray.parse(sys.argv[1:])' "${@:3}"
  while [[ $1 != -- ]]; do shift; done
  parses rollgraph "${@:2}"
}

ray() {
  while [[ $1 != -- ]]; do shift; done
  "${@:2}"
}

maturin() { parses maturin "$@"; }
.ci/archive() { test -x .ci/archive; }

# Training on the drawings takes minutes.
examples/learning/images.py() { parses python3 examples/learning/images.py "$@"; }

# The comparison with TRL takes minutes, so its flags only have to exist.
examples/benchmark/run() { has_flags examples/benchmark/compare.py "$@"; }

python3() {
  case ${1-} in
    # The sweep trains every graph, and another stage runs its quick form.
    examples/learning/sweep.py) has_flags "$@" ;;
    # The planner's accuracy and the time to a reward are matters of timing, so their scripts only have to load.
    examples/planner/accuracy.py | examples/agents/time_to_reward.py) [[ $(command python3 "$1" 2>&1) == *Usage:* ]] ;;
    *) command python3 "$@" ;;
  esac
}
