#include "records/arrow_module.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>

#include "core/error.hpp"

namespace lockstep::records {

const ArrowModule& load_arrow(const std::string& path, Container container) {
  const auto refusal = [&](const std::string& reason) {
    return InputError(
        fmt::format("{} is {}, which takes Apache Arrow, and {}; build with Arrow as docs/install.md says, "
                    "or convert the "
                    "file to JSON Lines",
                    path, name_of(container), reason));
  };
  // The same in the build directory and wherever an installed tree has been moved.
  std::error_code ignored;
  const std::filesystem::path module =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path() /
      "lib/lockstep/arrow.so";
  if (!std::filesystem::exists(module, ignored))
    throw refusal(fmt::format("this build is without it (there is no {})", module.string()));
  // It is never closed, and opening it again only finds it.
  void* const library = ::dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library == nullptr ? nullptr : ::dlsym(library, "lockstep_arrow_module");
  if (entry == nullptr) throw refusal(fmt::format("that cannot be loaded ({})", ::dlerror()));
  return *reinterpret_cast<decltype(&lockstep_arrow_module)>(entry)();
}

}  // namespace lockstep::records
