lockstep_library(text
  SOURCES added_tokens.cpp byte_stream.cpp chat.cpp chat_template.cpp decoding.cpp definition.cpp description.cpp
          encoder.cpp encoding.cpp jinja/filters.cpp jinja/functions.cpp jinja/lexer.cpp jinja/methods.cpp
          jinja/operators.cpp jinja/predicates.cpp jinja/printing.cpp jinja/string.cpp jinja/syntax.cpp
          jinja/template.cpp jinja/value.cpp json.cpp json_cursor.cpp merger.cpp normalizer.cpp pattern.cpp
          pieces.cpp pipeline.cpp pre_tokenizer.cpp reader.cpp regex_syntax.cpp replies.cpp segment.cpp
          sentencepiece.cpp signatures.cpp spelling.cpp token_finder.cpp tokenizer.cpp tokenizer_classes.cpp
          tokenizer_files.cpp tokenizer_versions.cpp transcript.cpp unicode.cpp vocabulary.cpp
  PUBLIC lockstep_core
  PRIVATE ICU::i18n ICU::uc LibArchive::LibArchive lockstep_protozero nlohmann_json::nlohmann_json ZLIB::ZLIB)
# g++ takes the files that are compiled together for headers, where a field of a private type would be a mistake.
target_compile_options(lockstep_text PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
