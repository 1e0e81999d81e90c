# After help.awk: prints the lines of completion.bash's table for the command $words.

function print_choices(place, list) {
  gsub(/,? or |, |[,|]/, " ", list)
  print "_lockstep_words['" place "']='" list "'"
}

END {
  for (i = 1; i <= parts; i++) {
    if (text[i] ~ /--section\.key=value/) takes_keys = 1
    if (is_key[i]) {
      keys = keys " --" term[i] "="
      if (match(text[i], /^[a-z0-9_-]+(, [a-z0-9_-]+)* or [a-z0-9_-]+(, or auto)?;/))
        print_choices("--" term[i], substr(text[i], 1, RLENGTH - 1))
    } else if (term[i] ~ /^[a-z_]+$/ && ENVIRON["words"] !~ / /) {
      found = found " " term[i]
    } else if (kind[i] == "usage" || term[i] ~ /^-/ || text[i] ~ /--version`/) {
      count = split(kind[i] == "entry" ? term[i] : text[i], word, /[][ `]+|, /)
      for (j = 1; j <= count; j++) {
        if (word[j] !~ /^--[a-z0-9_-]+$/ || seen[word[j]]++) continue
        found = found " " word[j]
        gsub(/[{}]/, "", word[j + 1])
        if (word[j + 1] ~ /^[a-z0-9_-]+([,|][a-z0-9_-]+)+$/) print_choices(ENVIRON["words"] " " word[j], word[j + 1])
      }
    }
  }
  # Only `train` lists the keys, but other commands take them too.
  if (keys != "") print "_lockstep_words[KEYS]='" keys "'"
  if (takes_keys) found = found " KEYS"
  print "_lockstep_words['" ENVIRON["words"] "']='" substr(found, 2) (seen["--help"] ? "" : " --help") "'"
}
