lockstep_library(records
  SOURCES json_layout.cpp json_syntax.cpp json_values.cpp lines.cpp listing.cpp names.cpp source.cpp window.cpp
          columns.cpp messages.cpp record.cpp
  PUBLIC lockstep_core lockstep_text)
