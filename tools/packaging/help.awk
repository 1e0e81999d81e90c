# Reads a --help text, of the program or of Python's argparse, into parts 1 to `parts`. Each has a kind[]: usage,
# heading, paragraph or entry; and a text[]. An entry, which is an option, a key or a command, also has a term[].

function add(new_kind, new_text) {
  kind[++parts] = new_kind
  text[parts] = new_text
  goes_on = 1
}

function trimmed(string) {
  gsub(/^ +| +$/, "", string)
  return string
}

/^ *$/ { goes_on = 0; next }
/^[Uu]sage: / { add("usage", substr($0, 8)); next }

# Boost may leave a single blank after an option, so its first row has to tell where the descriptions begin.
/^  -h \[ --help \]/ { column = index($0, "print") }

/^(  |    )[^ ]/ {
  if (goes_on && kind[parts] == "paragraph") kind[parts] = "heading"
  gap = length($0) + 1
  if (column && substr($0, column - 1, 1) == " ") gap = column
  else if (match(substr($0, 5), /  /)) gap = 4 + RSTART
  if (match($0, /^  [a-z_]+\.[a-z_0-9]+ /)) gap = RLENGTH
  add("entry", trimmed(substr($0, gap)))
  term[parts] = trimmed(substr($0, 1, gap - 1))
  if (term[parts] ~ /^[a-z_]+\.[a-z_0-9]+$/ && text[parts] ~ /; (default|required)/) is_key[parts] = 1
  if (is_key[parts]) text[parts] = text[parts] "\n"
  if (sub(/ \[ --/, ", --", term[parts])) sub(/ \]/, "", term[parts])
  next
}

/^ / || (goes_on && kind[parts] == "paragraph") {
  text[parts] = text[parts] (text[parts] ~ /(^|\n)$/ ? "" : " ") trimmed($0)
  next
}

{ add("paragraph", $0) }
