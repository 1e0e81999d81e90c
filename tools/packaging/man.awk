# After help.awk: prints the man page $page.

function roff(string) {
  gsub(/\\/, "\\e", string)
  gsub(/-/, "\\-", string)
  gsub(/'/, "\\(aq", string)
  while (sub(/`/, "\\fB", string)) sub(/`/, "\\fR", string)
  if (match(string, /\n/)) string = substr(string, 1, RSTART) ".br\n\\&" substr(string, RSTART + 1)
  return "\\&" string
}

END {
  print ".TH " toupper(ENVIRON["page"]) " 1 \"\" \"" ENVIRON["version"] "\" Lockstep\n.ad l\n.nh"
  print ".SH NAME\n" ENVIRON["page"] " \\- " ENVIRON["summary"]
  for (i = 1; i <= parts; i++) if (kind[i] == "usage") print ".SH SYNOPSIS\n" roff(text[i]) "\n.SH DESCRIPTION"
  for (i = 1; i <= parts; i++) {
    if (kind[i] == "heading") print ".SS " roff(toupper(substr(text[i], 1, 1)) substr(text[i], 2))
    if (kind[i] == "paragraph") print ".PP\n" roff(text[i])
    if (kind[i] == "entry" && text[i] != "") print ".TP\n\\fB" roff(term[i]) "\\fR\n" roff(text[i])
  }
}
