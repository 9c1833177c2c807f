#include "io/samples.hpp"
#include "support/process.hpp"
#include "support/support.hpp"

#include <ferry/file.hpp>

#include <sys/stat.h>

namespace ferry::test {
namespace {

namespace fs = std::filesystem;

testing::AssertionResult cannot_open(const std::string& path, std::string_view cause) {
  return refuses<file_error>([&] { static_cast<void>(ferry::open(path)); }, {path, cause});
}

std::string one_tensor(const std::string& type, const std::string& shape,
                       const std::string& offsets, std::size_t data_bytes) {
  return safetensors_file('{' + tensor_entry("x", type, shape, offsets) + '}',
                          std::string(data_bytes, 'd'));
}

TEST(Formats, ADamagedOrForeignFileIsRefusedWithItsCause) {
  const std::string pair =
      '{' + tensor_entry("x", "U8", "4", "0,4") + ',' + tensor_entry("y", "U8", "4", "2,6") + '}';
  const std::string twice =
      '{' + tensor_entry("x", "U8", "1", "0,1") + ',' + tensor_entry("x", "U8", "1", "1,2") + '}';
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "empty"},
      {"some text, as a web page has", "not a .npy"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"},
      {"PK\x03\x04 and so on", "zip"},
      {"\x80\x04\x95 and so on", "pickle"},
      {R"({"meta":{"a": 1}})", "no weight_map"},
      {npy_file(npy_dict("|O", "(1,)"), "data"), "pickled"},
      {npy_file(npy_dict("<U3", "(1,)"), "data"), "'<U3'"},
      {npy_file(npy_dict("", "(1,)"), "data"), "type ''"},
      {npy_file("{'descr': [('a', '<i4')], 'shape': ()}", ""), "records"},
      {npy_file(npy_dict("<f4", "(2,)"), "1234567"), "truncated"},
      {npy_file(npy_dict("<f4", "(-1,)"), ""), "negative"},
      {npy_file(npy_dict("<f4", "(4294967296, 4294967296)"), ""), "overflows"},
      {npy_file(npy_dict("<f4", "(0, 4294967296, 4294967296)"), ""), "overflows"},
      {npy_file(npy_dict("<f4", "(99999999999999999999,)"), ""), "overflows"},
      {npy_file("{'descr': '<f4', 'shape': ()}", "1234"), "fortran_order"},
      {npy_file(npy_dict("<f4", "()"), "1234", 4), "version 4.0"},
      {std::string("\x93NUMPY\2\0\xFF\xFF\xFF\xFF", 12), "100 MB"},
      {raw(std::array<std::uint64_t, 1>{100'000'001}) + "{}", "100 MB"},
      {raw(std::array<std::uint64_t, 1>{~0ULL}) + "{}", "100 MB"},
      {safetensors_file("{\"x\":" + std::string(64, '[') + std::string(64, ']') + "}", ""),
       "64 levels"},
      {safetensors_file("{\"x\":", ""), "JSON is damaged"},
      {safetensors_file(R"({"x":{"dtype":"U8"}})", ""), "lacks"},
      {safetensors_file(R"({"__metadata__":{"a":1}})", ""), "strings"},
      {safetensors_file(pair, "123456"), "overlap"},
      {safetensors_file(twice, "12"), "twice"},
      {one_tensor("F32", "2", "0,8", 7), "past its end"},
      {one_tensor("F32", "2", "0,8", 9), "belong to no"},
      {one_tensor("F32", "2", "1,9", 9), "belong to none"},
      {one_tensor("F32", "2", "8,0", 8), "offsets 8 to 0"},
      {one_tensor("F32", "3", "0,8", 8), "takes 12"},
      {one_tensor("F32", "4611686018427387904,4", "0,0", 0), "overflows"},
      {one_tensor("F32", "-2", "0,8", 8), "whole numbers"},
      {one_tensor("U8", "1", "18446744073709551614,18446744073709551615", 1), "overflows"},
      {one_tensor("F4", "3", "0,2", 2), "whole bytes"},
      {one_tensor("Q4", "2", "0,8", 8), "'Q4'"},
  };
  const scratch_folder folder;
  for (const auto& [contents, cause] : cases) {
    write_file(folder / "bad", contents);
    EXPECT_TRUE(cannot_open(folder / "bad", cause));
  }
  EXPECT_TRUE(cannot_open(folder / "none", "No such file"));
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(cannot_open(folder / "pipe", "pipe"));
}

TEST(Formats, AFileCutAnywhereIsCalledTruncated) {
  const scratch_folder folder;
  for (const std::string& whole :
       {one_tensor("F32", "2", "0,8", 8), npy_file(npy_dict("<f4", "(2,)"), "12345678")}) {
    for (std::size_t length = 0; length < whole.size(); ++length) {
      write_file(folder / "cut", whole.substr(0, length));
      ASSERT_TRUE(cannot_open(folder / "cut", "truncated")) << length;
    }
  }
}

TEST(Formats, AHeadersLengthMayLookLikeAnotherFormat) {
  const scratch_folder folder;
  for (const std::size_t length : {0x7BU, 0x80U, 0x7B20U, 0xFEFFU}) {
    std::string header = '{' + tensor_entry("x", "U8", "", "0,1") + '}';
    header.resize(length, ' ');
    write_file(folder / "a", safetensors_file(header, "d"));
    EXPECT_EQ(ferry::open(folder / "a").tensors().size(), 1U);
  }
}

TEST(Formats, ValuesOfLessThanAByteArePacked) {
  const scratch_folder folder;
  const auto extents_of = [&](const std::string& contents) {
    write_file(folder / "a", contents);
    return ferry::open(folder / "a").tensors().front().extents;
  };
  using extents = std::vector<std::ptrdiff_t>;
  EXPECT_EQ(extents_of(one_tensor("F4", "3,4", "0,6", 6)), (extents{3, 2}));
  EXPECT_EQ(extents_of(one_tensor("F4", "4,3", "0,6", 6)), (extents{6}));
  EXPECT_EQ(extents_of(one_tensor("F6_E2M3", "2,8", "0,12", 12)), (extents{2, 2}));
}

class Shards : public testing::Test {
 protected:
  Shards() {
    fs::create_directory(model);
    write_file(folder / "blob", one_tensor("U8", "2", "0,2", 2));
    fs::create_symlink("../blob", model + "/m-00001-of-00002.safetensors");
    write_file(model + "/m-00002-of-00002.safetensors",
               safetensors_file('{' + tensor_entry("y", "I8", "", "0,1") + '}', "d"));
  }

  void index_with(const std::string& shard_of_y) const {
    write_file(index,
               "\xEF\xBB\xBF{\"weight_map\": {\"x\": \"m-00001-of-00002.safetensors\",\r\n"
               "\"y\": \"" +
                   shard_of_y + "\"}}");
  }

  scratch_folder folder;
  std::string model = folder / "model";
  std::string index = model + "/m.safetensors.index.json";
};

TEST_F(Shards, OpenFromTheirIndexOrFolderThroughLinks) {
  index_with("m-00002-of-00002.safetensors");
  for (const std::string& path : {index, model}) {
    const file all = ferry::open(path);
    ASSERT_EQ(all.tensors().size(), 2U);
    EXPECT_EQ(all.tensors()[1].name, "y");
  }
}

TEST_F(Shards, ThatAreMissingOrOutsideTheFolderAreRefused) {
  EXPECT_TRUE(cannot_open(model, "no index"));
  for (const std::string& outside : {std::string("../blob"), folder / "blob"}) {
    index_with(outside);
    EXPECT_TRUE(cannot_open(index, "outside its folder"));
  }
  index_with("m-00001-of-00002.safetensors");
  EXPECT_TRUE(cannot_open(index, "lacks tensor 'y'"));
  fs::remove(model + "/m-00002-of-00002.safetensors");
  index_with("m-00002-of-00002.safetensors");
  EXPECT_TRUE(cannot_open(index, "'m-00002-of-00002.safetensors' is missing"));
  fs::remove(index);
  EXPECT_TRUE(cannot_open(model, "other shards are missing"));
}

}  // namespace
}  // namespace ferry::test
