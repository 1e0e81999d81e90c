#include "data/images/images.hpp"

#include <gmock/gmock.h>

#include <set>

#include "core/error.hpp"
#include "core/file.hpp"
#include "input/parameters.hpp"
#include "model/family.hpp"
#include "support/image_files.hpp"

namespace lockstep::testing {
namespace {

using data::ImageFiles;
using data::Images;
using data::ImageSplit;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr ImageShape kSmallImage{1, 5, 7};

void expect_content(const Images& images, const MadeUpImages& expected) {
  EXPECT_EQ(std::string(images.labels().begin(), images.labels().end()), expected.labels);
  EXPECT_EQ(std::string(images.pixels(0), images.pixels(images.count())), expected.pixels);
}

struct ImageSample {
  ImageSample(const data::Samples& samples, Index number, Index size) : pixels(size) {
    samples.read(number, {.targets = std::span(&label, 1), .pixels = pixels});
  }

  std::int32_t label = -1;
  std::vector<float> pixels;
};

TEST(Images, ReadsCifarBatches) {
  const Scratch scratch;
  write_cifar_folder(scratch, "cifar-10-batches-bin", 3);
  const Images training{ImageFiles(scratch.path(), ImageSplit::train)};
  EXPECT_EQ(training.files().shape().text(), "3x32x32");
  expect_content(training, MadeUpImages(15, {3, 32, 32}, 10, 1));
  expect_content(Images(ImageFiles(scratch.path(), ImageSplit::test)), MadeUpImages(3, {3, 32, 32}, 10, 2));
  EXPECT_EQ(training.files().class_names().at(9), "truck");
}

TEST(Images, ReadsIdxFilesHoweverTheyAreNamedAndPacked) {
  const Scratch scratch;
  const std::string folder = write_idx_folder(scratch, "idx", kSmallImage, 3, 300, 4);
  const Images plain{ImageFiles(folder, ImageSplit::train)};
  EXPECT_EQ(plain.files().shape(), kSmallImage);
  expect_content(plain, MadeUpImages(300, kSmallImage, 3, 1));

  scratch.write("idx/train-images-idx3-ubyte.gz", gzipped(read_file(folder + "/train-images-idx3-ubyte")));
  std::filesystem::remove(folder + "/train-images-idx3-ubyte");
  std::filesystem::rename(folder + "/train-labels-idx1-ubyte", folder + "/train-labels.idx1-ubyte");
  EXPECT_EQ(Images(ImageFiles(folder, ImageSplit::train)).fingerprint(), plain.fingerprint());
  EXPECT_THAT(data::describe_images(folder), AllOf(HasSubstr("300 images of 1x5x7"), HasSubstr("2, 1, 1")));
}

// Replaces one file of a folder at a time.
void expect_refusals(const Scratch& scratch, const std::string& name,
                     const std::vector<std::pair<std::string, std::string>>& contents_and_messages) {
  const std::string original = read_file(scratch / name);
  const auto inspect = [&] { data::describe_images(std::filesystem::path(scratch / name).parent_path()); };
  for (const auto& [content, message] : contents_and_messages) {
    scratch.write(name, content);
    EXPECT_THAT(inspect, ThrowsMessage<InputError>(AllOf(HasSubstr(name), HasSubstr(message))));
  }
  std::filesystem::remove(scratch / name);
  EXPECT_THAT(inspect, ThrowsMessage<InputError>(HasSubstr(name + ": No such file")));
  scratch.write(name, original);
}

TEST(Images, NamesABadIdxFile) {
  const Scratch scratch;
  write_idx_folder(scratch, "idx", kSmallImage, 3, 9, 4);
  const std::string good = read_file(scratch / "idx/t10k-images-idx3-ubyte");
  const std::string packed = gzipped(good);
  std::string wrong_sum = packed;
  wrong_sum[packed.size() - 6] ^= 1;
  std::string of_floats = good;
  of_floats[2] = 0x0d;
  expect_refusals(scratch, "idx/t10k-images-idx3-ubyte",
                  {{"", "is empty"},
                   {"<html>", "is not an IDX file"},
                   {good.substr(0, 10), "within its header"},
                   {good.substr(0, good.size() - 1), "promises 4x5x7 bytes, and it has only 139"},
                   {good + "\n", "and it has 141"},
                   {gzipped(good.substr(0, 50)), "it has only 34"},
                   {gzipped(good + "\n"), "it has more"},
                   {packed.substr(0, packed.size() - 3), "gzip file that is cut short"},
                   {wrong_sum, "gzip file that is damaged"},
                   {gzipped(packed), "compressed twice"},
                   {of_floats, "type 0x0d"},
                   {idx_file({4}, "abcd"), "holds labels, and not images"},
                   {idx_file({0, 5, 7}, ""), "an empty array"},
                   {gzipped(idx_file({0xffffffff, 0xffffffff, 0xffffffff}, "")), "it has fewer"},
                   {idx_file({3, 1, 1}, "abc"), "has 4 labels, but"}});
}

TEST(Images, NamesABadCifarFile) {
  const Scratch scratch;
  write_cifar_folder(scratch, "cifar", 2);
  const std::string good = read_file(scratch / "cifar/data_batch_3.bin");
  expect_refusals(scratch, "cifar/data_batch_3.bin",
                  {{"", "is empty"},
                   {good.substr(0, 5000), "1 record of 3073 and 1927 more"},
                   {good.substr(0, 3073), "has 1 image and"},
                   {good.substr(0, 3073) + std::string(3073, 'a'), "image 2 has the label 97"}});
  scratch.write("cifar/batches.meta.txt", "cat\ndog\n");
  EXPECT_THAT([&] { ImageFiles(scratch / "cifar", ImageSplit::test); },
              ThrowsMessage<InputError>(HasSubstr("batches.meta.txt is not 10 names")));
  scratch.write("data_batch_1", "");
  EXPECT_THAT([&] { ImageFiles(scratch.path(), ImageSplit::test); },
              ThrowsMessage<InputError>(HasSubstr("the Python version")));
}

TEST(Images, AreNormalisedByChannelAndOrderedByClass) {
  const Scratch scratch;
  const Images images{ImageFiles(write_cifar_folder(scratch, "cifar", 3), ImageSplit::train)};
  const data::ImageSettings settings{.mean = {0.1, 0.2, 0.3}, .deviation = {0.5}, .flip = true, .crop = 4};
  // Images 0, 10, 1 and 11 come first.
  const ImageSample sample(*data::images_by_class(images, settings), 3, 3072);
  EXPECT_EQ(sample.label, 1);
  for (Index i = 0; i < 3072; ++i)
    ASSERT_NEAR(sample.pixels[i], (images.pixels(11)[i] / 255.0 - settings.mean[i / 1024]) / 0.5, 1e-6) << i;
}

// With one image to a label, the label says which image a sample must be a view of.
TEST(Images, EachEpochShowsEachOnceInSomeFlipAndCrop) {
  constexpr Index kCount = 6;
  const Scratch scratch;
  const Images images{
      ImageFiles(write_idx_folder(scratch, "idx", kSmallImage, kCount, kCount, 1), ImageSplit::train)};
  const auto view_of = [&](Index image, int view) {
    std::vector<float> pixels;
    for (Index i = 0; i < kSmallImage.size(); ++i) {
      const Index y = i / 7 + view / 3 % 3 - 1;
      const Index x = (view >= 9 ? 6 - i % 7 : i % 7) + view % 3 - 1;
      const int byte = y >= 0 && y < 5 && x >= 0 && x < 7 ? images.pixels(image)[y * 7 + x] : 0;
      pixels.push_back(static_cast<float>((byte / 255.0 - 0.5) / 0.25));
    }
    return pixels;
  };
  const auto views_seen = [&](bool flip, Index crop) {
    const auto samples =
        data::shuffled_images(images, {{0.5}, {0.25}, flip, crop}, RandomKey(1), RandomKey(2));
    std::set<int> views;
    std::set<std::vector<std::int32_t>> orders;
    for (Index epoch = 0; epoch < 30; ++epoch) {
      std::vector<std::int32_t> order;
      for (Index number = epoch * kCount; number < (epoch + 1) * kCount; ++number) {
        const ImageSample sample(*samples, number, kSmallImage.size());
        int view = 0;
        while (view < 18 && view_of(sample.label, view) != sample.pixels) ++view;
        views.insert(view);
        order.push_back(sample.label);
      }
      EXPECT_THAT(order, ::testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5));
      orders.insert(order);
    }
    EXPECT_GT(orders.size(), 25);
    return views;
  };
  EXPECT_THAT(views_seen(false, 0), ElementsAre(4));
  EXPECT_THAT(views_seen(true, 0), ElementsAre(4, 13));
  EXPECT_THAT(views_seen(true, 1), AllOf(::testing::SizeIs(18), ::testing::Each(::testing::Lt(18))));
}

input::Parameters cifar_input(const std::vector<std::string>& overrides = {}) {
  return {read_file(LOCKSTEP_SOURCE_DIR "/inputs/cifar10.ini"), "cifar10.ini", overrides};
}

TEST(ConvnetInput, MakesTheClassicNetwork) {
  const model::Model model = model::make_model(cifar_input().job().model, {.micro_batch = 8});
  EXPECT_EQ(model.parameters.elements(), 62'006);
  EXPECT_THAT(model.parameters[2].shape, ElementsAre(16, 6, 5, 5));
  EXPECT_EQ(model.flops_per_token, 4 * 6 * 75 * 784 + 6 * (16 * 150 * 100 + 400 * 120 + 120 * 84 + 84 * 10));
  const Job frozen = cifar_input({"--model.freeze=convolutions.0, convolutions.1.weight"}).job();
  EXPECT_EQ(model::make_model(frozen.model).flops_per_token,
            model.flops_per_token - 2 * (6 * 75 * 784 + 16 * 150 * 100));
}

TEST(ConvnetInput, ReadsListsAsTheyAreTypedAndAsItWritesThem) {
  const std::string text = cifar_input().effective_text();
  EXPECT_EQ(cifar_input({"--model.image=3 × 32 × 32", "--model.channels=[6 16]", "--model.linear=(120,84)"})
                .effective_text(),
            text);
  EXPECT_EQ(input::Parameters(text, "cifar10.ini", {}).effective_text(), text);
  EXPECT_THAT(cifar_input({"--model.linear=None"}).job().model.convnet.linear, ElementsAre());
}

TEST(ConvnetInput, RefusesWhatCannotWork) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"--model.layers=2", "model.layers = 2 is only for language models"},
      {"--data.split=9,1", "is only for language models"},
      {"--train.eval_batches=3", "is only for language models"},
      {"--model.family=gpt", "model.image = 3x32x32 is only for convnet"},
      {"--model.image=32x32", "such as 3x32x32"},
      {"--model.channels=6,0", "has 0, which is out of range"},
      {"--model.channels=none", "has 0 numbers"},
      {"--model.kernel=5,5,5", "has 3 numbers for 2 convolutions"},
      {"--model.kernel=15", "too wide for convolution 2, whose input is 6x9x9"},
      {"--model.pool=2,11", "whose output is 16x10x10; use at most 10"},
      {"--model.padding=5", "use at most 4"},
      {"--model.image=3x2048x2048", "use fewer channels"},
      {"--data.mean=0,5", "has 5, which is out of range"},
      {"--data.std=0.2,0.3", "has 2 numbers for 3 channels"},
      {"--data.crop=32", "it is the padding"},
      {"--data.path=1 a 2 b", "is a blend"},
      {"--parallel.tensor=2", "which a convnet does not have"}};
  for (const auto& mistake : mistakes)
    EXPECT_THAT([&] { cifar_input({mistake.first}); }, ThrowsMessage<InputError>(HasSubstr(mistake.second)));
}

}  // namespace
}  // namespace lockstep::testing
