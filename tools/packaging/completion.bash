# shellcheck shell=bash
# Completion for Lockstep and its tools. Where it offers nothing, bash offers files.

# The build fills this in from --help: the words that may follow "PROGRAM [COMMAND] [--OPTION]", or "--KEY".
declare -gA _lockstep_words

_lockstep() {
  local command=${COMP_WORDS[0]##*/} current=${COMP_WORDS[COMP_CWORD]} option=${COMP_WORDS[COMP_CWORD - 1]}
  if ((COMP_CWORD > 1)) && [[ ${_lockstep_words["$command ${COMP_WORDS[1]}"]-} && ${COMP_WORDS[1]} != -* ]]; then
    command+=" ${COMP_WORDS[1]}"
  fi
  # Bash makes three words of --key=value.
  if [[ $current == = ]]; then current=; elif [[ $option == = ]]; then option=${COMP_WORDS[COMP_CWORD - 2]}; fi

  local word words
  if [[ $option == --* && $current != -* ]]; then
    read -ra words <<<"${_lockstep_words["$command $option"]-${_lockstep_words["$option"]-}}"
  else
    word=${_lockstep_words["$command"]-}
    read -ra words <<<"${word/KEYS/${_lockstep_words[KEYS]}}"
  fi
  COMPREPLY=()
  for word in "${words[@]}"; do
    [[ $word == "$current"* ]] || continue
    # Options are offered once a dash has been typed, and commands only in the first place.
    if [[ $word == -* ]]; then [[ $current == -* ]]; else [[ $COMP_CWORD == 1 || $option == --* ]]; fi &&
      COMPREPLY+=("$word")
  done
  if [[ ${#COMPREPLY[@]} == 1 && ${COMPREPLY[0]} == *= ]]; then compopt -o nospace 2>/dev/null; fi
  return 0
}
complete -o default -F _lockstep lockstep lockstep-compare lockstep-report lockstep-scaling

