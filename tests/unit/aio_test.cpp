#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "aio/scratch_file.hpp"
#include "core/random.hpp"
#include "support/scratch.hpp"
#include "zero/storage.hpp"

namespace lockstep::testing {
namespace {

using aio::kPage;
using Direction = aio::Request::Direction;

class Pages {
 public:
  explicit Pages(Index count)
      : memory_((count + 1) * kPage),
        all_(zero::whole_pages({memory_.data(), std::ssize(memory_)}).data, count * kPage) {}

  std::span<std::byte> at(Range pages) const {
    return all_.subspan(pages.begin * kPage, pages.size() * kPage);
  }
  std::span<std::byte> all() const { return all_; }
  bool operator==(const Pages& other) const {
    return std::memcmp(all_.data(), other.all_.data(), all_.size()) == 0;
  }

  void scramble() const {
    for (std::size_t at = 0; at < all_.size(); at += 512) {
      const std::uint64_t bits = RandomKey(3).at(static_cast<Index>(at)).bits();
      std::memcpy(&all_[at], &bits, sizeof(bits));
    }
  }

 private:
  std::vector<std::byte> memory_;
  std::span<std::byte> all_;
};

class DiskQueue : public ::testing::TestWithParam<std::tuple<aio::Engine, bool>> {
 protected:
  static constexpr Index kPages = 1200;

  void SetUp() override {
    try {
      queue = aio::make_queue(file, {.engine = std::get<0>(GetParam()), .block_bytes = 5000, .depth = 3});
    } catch (const std::system_error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  // In all slots at once: a few pages in each, and then more blocks than a request is cut into.
  void transfer(Direction direction, const Pages& pages) const {
    Range part;
    for (Index slot = 0; slot < aio::Queue::kSlots; ++slot) {
      part = {part.end, slot + 1 < aio::Queue::kSlots ? part.end + slot : kPages};
      queue->start(slot, {direction, part.begin * kPage, pages.at(part)});
    }
    for (Index slot = aio::Queue::kSlots - 1; slot >= 0; --slot) queue->wait(slot);
  }

  const Scratch scratch;
  const aio::ScratchFile file{scratch.path(), kPages* kPage, std::get<1>(GetParam())};
  const Pages written{kPages}, read{kPages};
  std::unique_ptr<aio::Queue> queue;
};

TEST_P(DiskQueue, ReadsZerosAndThenWhatWasWritten) {
  read.scramble();
  transfer(Direction::read, read);
  EXPECT_TRUE(read == written);
  written.scramble();
  transfer(Direction::write, written);
  transfer(Direction::read, read);
  EXPECT_TRUE(read == written);
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
}

TEST_P(DiskQueue, AgreesWithThePageCache) {
  written.scramble();
  file.read(0, read.all());  // which leaves zeros in it
  transfer(Direction::write, written);
  file.read(0, read.all());
  EXPECT_TRUE(read == written);

  const std::span<std::byte> odd = written.all().subspan(kPage - 3, 11);
  std::ranges::fill(odd, std::byte{7});
  file.write(kPage - 3, odd);
  file.flush();
  transfer(Direction::read, read);
  EXPECT_TRUE(read == written);
}

TEST_P(DiskQueue, ReportsAFailureOnceAndGoesOn) {
  ASSERT_EQ(::ftruncate(file.descriptor(), 100 * kPage), 0);
  queue->start(0, {Direction::read, 0, read.at({0, 101})});
  queue->start(1, {Direction::read, 0, written.at({0, 100})});
  EXPECT_THAT([&] { queue->wait(0); }, ::testing::ThrowsMessage<std::system_error>(
                                           ::testing::HasSubstr("cannot read " + scratch.path().string())));
  EXPECT_NO_THROW(queue->wait(0));
  EXPECT_NO_THROW(queue->wait(1));

  const File read_only("/dev/null", O_RDONLY);
  ASSERT_GE(::dup2(read_only.descriptor(), file.descriptor()), 0);
  queue->start(0, {Direction::write, 0, written.all()});
  EXPECT_THAT([&] { queue->wait(0); },
              ::testing::ThrowsMessage<std::system_error>(::testing::HasSubstr("cannot write")));
  queue->start(0, {Direction::write, 0, written.all()});  // and is left to the destructor
}

INSTANTIATE_TEST_SUITE_P(Engines, DiskQueue,
                         ::testing::Combine(::testing::Values(aio::Engine::io_uring, aio::Engine::threads),
                                            ::testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param) == aio::Engine::threads ? "threads"
                                                                                              : "io_uring") +
                                  (std::get<1>(test.param) ? "_direct" : "_cached");
                         });

// A ring needs a descriptor, and threads do not.
TEST(ScratchFile, IsReachedByThreadsWhereThereIsNoRing) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer opens a pipe to look at an object, and this test allows no new file";
#endif
  const Scratch scratch;
  const aio::ScratchFile file(scratch.path(), kPage, true);
  rlimit before{};
  ::getrlimit(RLIMIT_NOFILE, &before);
  const rlimit none{0, before.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  EXPECT_THROW(aio::make_queue(file, {.engine = aio::Engine::io_uring}), std::system_error);
  const std::unique_ptr<aio::Queue> queue = aio::make_queue(file, {});
  ::setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_EQ(queue->name(), "threads");
}

TEST(ScratchFile, RefusesMoreThanTheDiskHolds) {
  const Scratch scratch;
  EXPECT_THAT([&] { aio::ScratchFile(scratch.path(), Index{1} << 60, true); },
              ::testing::ThrowsMessage<std::system_error>(::testing::HasSubstr("cannot reserve")));
}

}  // namespace
}  // namespace lockstep::testing
