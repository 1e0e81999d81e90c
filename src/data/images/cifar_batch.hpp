#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/image_shape.hpp"

// The binary version of CIFAR-10 (Krizhevsky, 2009). A batch has no header, and each of its records is a
// label and then the red, green and blue planes. Errors are InputError.
namespace lockstep::data {

constexpr ImageShape kCifarShape{3, 32, 32};

// At least 1.
Index count_cifar_batch(const std::filesystem::path& path);

// labels: [count]    pixels: [count, kCifarShape.size()]
void read_cifar_batch(const std::filesystem::path& path, Index count, std::uint8_t* labels,
                      std::uint8_t* pixels);

// batches.meta.txt, which has a name on each line.
std::vector<std::string> read_cifar_class_names(const std::filesystem::path& path);

}  // namespace lockstep::data
