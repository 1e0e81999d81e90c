#include "store/safetensors.hpp"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <random>

#include "core/error.hpp"
#include "store/stored_matrix.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
namespace safetensors = store::safetensors;

std::string file_of(const std::string& header, Index data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(data_bytes, 0);
}

std::string tensor(const std::string& name, const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TEST(Safetensors, RefusesHeadersThatLie) {
  const std::string a = tensor("a", "[2]", "[0,8]");
  const Scratch scratch;
  for (const auto& [file, problem] : std::vector<std::pair<std::string, std::string>>{
           {file_of("{" + a + "}", 7), "it is truncated: it has 69 bytes, and its header describes 70"},
           {file_of("{" + a + "}", 9), "it has 71 bytes, and its header describes 70"},
           {file_of("{" + a + "," + tensor("b", "[2]", "[4,12]") + "}", 12), R"("b" overlaps)"},
           {file_of("{" + a + "," + tensor("b", "[2]", "[12,20]") + "}", 20), R"("b" follows a gap)"},
           {file_of("{" + tensor("a", "[3]", "[0,8]") + "}", 8), "is F32 [3], which is not the 8 bytes"},
           {file_of("{" + tensor("a", "[4294967296,4294967296]", "[0,0]") + "}", 0), "not the 0 bytes"},
           {file_of("{" + tensor("a", "[-2]", "[0,8]") + "}", 8), "has the shape [-2]"},
           {file_of("{" + tensor("a", "[2.5]", "[0,8]") + "}", 8), "has the shape [2.5]"},
           {file_of("{" + tensor("a", "[2]", "[8,0]") + "}", 8), "has the data_offsets [8,0]"},
           {file_of("{" + tensor("a", "[2]", "[0,18446744073709551615]") + "}", 8), "has the data_offsets"},
           {file_of(R"({"a":{"dtype":"F31","shape":[],"data_offsets":[0,4]}})", 4), R"(unknown dtype "F31")"},
           {file_of(R"({"a":7})", 0), "has no dtype"},
           {file_of("[]", 0), "not a JSON object"},
           {file_of("{" + a, 8), "invalid JSON"},
           {file_of(std::string(1000, '['), 0), "nested"},
           {file_of(std::string((16 << 20) + 1, ' '), 0), "the limit is 16"},
           {std::string(16, '\xff'), "claims a header of 18446744073709551615"},
           {"version https://git-lfs.example/spec/v1\n", "Git LFS"}}) {
    const std::string path = scratch.write("model.safetensors", file);
    EXPECT_THAT([&] { safetensors::open(path); },
                ThrowsMessage<InputError>(AllOf(HasSubstr(path + " is damaged: "), HasSubstr(problem))));
  }
}

TEST(Safetensors, RefusesEveryTruncationAndAPipe) {
  const Scratch scratch;
  const std::string file = file_of("{" + tensor("a", "[2,3]", "[0,24]") + "}", 24);
  EXPECT_EQ(safetensors::open(scratch.write("whole", file)).tensors.size(), 1);
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT([&] { safetensors::open(scratch.write("cut", file.substr(0, size))); },
                ThrowsMessage<InputError>(HasSubstr("truncated")));
  }
  ASSERT_EQ(::mkfifo((scratch / "pipe").c_str(), 0600), 0);
  EXPECT_THROW(safetensors::open(scratch / "pipe"), InputError);
}

// Whole numbers below 256, which every precision holds exactly.
float element(Index row, Index col) { return static_cast<float>((row * 31 + col * 7) % 251); }

TEST(StoredMatrix, GivesAnyBlockInAnyPrecision) {
  const Scratch scratch;
  std::mt19937 random(1);
  const auto below = [&](Index bound) { return static_cast<Index>(random() % bound); };
  for (int trial = 0; trial < 100; ++trial) {
    // The first trials take several tiles down, or across.
    const bool is_large = trial < 4;
    const Index rows = is_large ? 2 : 1 + below(90);
    const Index cols = is_large ? 270'000 : 1 + below(90);
    store::StoredMatrix matrix{nullptr, below(9), static_cast<Precision>(below(3)),
                               rows,    cols,     trial % 2 == 0};
    std::string file(matrix.offset, 0);
    with_storage_type(matrix.precision, [&]<class Real>(Real value) {
      for (Index i = 0; i < rows * cols; ++i) {
        value = Real(matrix.by_columns ? element(i % rows, i / rows) : element(i / cols, i % cols));
        file.append(reinterpret_cast<const char*>(&value), sizeof value);
      }
    });
    matrix.file = std::make_shared<File>(scratch.write("matrix", file), O_RDONLY);

    const Index top = is_large ? 0 : below(rows);
    const Index left = below(is_large ? 9 : cols);
    const Index height = is_large ? rows : below(rows - top + 1);
    const Index width = is_large ? cols - left : below(cols - left + 1);
    const Index stride = width + below(2);
    const auto wanted = static_cast<Precision>(below(3));
    with_storage_type(wanted, [&]<class Real>(Real /*zero*/) {
      std::vector<Real> block(height * stride, Real(-1.0F));
      store::read_block(matrix, top, left,
                        {reinterpret_cast<std::byte*>(block.data()), wanted, height, width, stride});
      for (Index i = 0; i < height * stride; ++i) {
        const float expected = i % stride < width ? element(top + i / stride, left + i % stride) : -1;
        if (float(block[i]) != expected) FAIL() << "trial " << trial << ", element " << i;
      }
    });
  }
}

}  // namespace
}  // namespace lockstep::testing
