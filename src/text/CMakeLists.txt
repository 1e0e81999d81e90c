lockstep_library(text
  SOURCES added_tokens.cpp chat.cpp definition.cpp encoder.cpp json.cpp merger.cpp pieces.cpp pipeline.cpp
          sentencepiece.cpp spelling.cpp tokenizer.cpp tokenizer_files.cpp unicode.cpp
          chat_template.cpp replies.cpp transcript.cpp
          jinja/filters.cpp jinja/functions.cpp jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp jinja/predicates.cpp
          jinja/printing.cpp jinja/string.cpp jinja/syntax.cpp jinja/template.cpp jinja/value.cpp
  PUBLIC lockstep_core
  PRIVATE ICU::uc nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_sources(lockstep_text PRIVATE byte_stream.cpp encoding.cpp reader.cpp signatures.cpp)
target_sources(lockstep_text PRIVATE decoding.cpp description.cpp normalizer.cpp pattern.cpp pre_tokenizer.cpp
               regex_syntax.cpp token_finder.cpp tokenizer_classes.cpp tokenizer_versions.cpp vocabulary.cpp)
target_link_libraries(lockstep_text PRIVATE ICU::i18n LibArchive::LibArchive lockstep_protozero)
# g++ takes the files that are compiled together for headers, where a field of a private type would be a mistake.
target_compile_options(lockstep_text PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
