#include "store/hdf5.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <string_view>
#include <system_error>
#include <type_traits>

#include "core/precision.hpp"

namespace lockstep::store::hdf5 {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints hold memory's bytes as they are");

[[noreturn]] void throw_last_error() {
  std::string cause;
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* entry, void* kept) -> herr_t {
    if (depth == 0 && entry->desc != nullptr) *static_cast<std::string*>(kept) = entry->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &cause);

  // HDF5 passes errno on only as text.
  constexpr std::string_view kErrno = "errno = ";
  if (const std::size_t at = cause.find(kErrno); at != std::string::npos) {
    int code = 0;
    std::from_chars(cause.data() + at + kErrno.size(), cause.data() + cause.size(), code);
    throw std::system_error(code, std::generic_category());
  }
  throw Error("HDF5 reports: " + cause.substr(0, cause.find('\n')));
}

template <class Result>
Result check(Result result) {
  if (result < 0) throw_last_error();
  return result;
}

// Described by its fields, from which any reader can convert it. It lasts as long as the library.
hid_t sixteen_bit_float(std::size_t exponent_bits) {
  const hid_t type = check(H5Tcopy(H5T_IEEE_F32LE));
  const std::size_t fraction_bits = 15 - exponent_bits;
  check(H5Tset_fields(type, 15, fraction_bits, exponent_bits, 0, fraction_bits));
  check(H5Tset_size(type, 2));
  check(H5Tset_ebias(type, (std::size_t{1} << (exponent_bits - 1)) - 1));
  check(H5Tlock(type));
  return type;
}

template <class T>
hid_t number_type() {
  if constexpr (sizeof(T) == 2) {
    static const hid_t kType = sixteen_bit_float(std::is_same_v<T, Bfloat16> ? 8 : 5);
    return kType;
  }
  if (std::is_same_v<T, float>) return H5T_IEEE_F32LE;
  if (std::is_same_v<T, double>) return H5T_IEEE_F64LE;
  return std::is_signed_v<T> ? H5T_STD_I64LE : H5T_STD_U64LE;
}

// Of fixed length, since strings of variable length live in a heap that has no checksum.
Handle text_type(const std::string& text) {
  Handle type(H5Tcopy(H5T_C_S1));
  check(H5Tset_size(type.id(), text.size() + 1));
  check(H5Tset_cset(type.id(), H5T_CSET_UTF8));
  return type;
}

void require_scalar(const Handle& space) {
  if (H5Sget_simple_extent_npoints(space.id()) != 1) throw Error("it has an array in place of one value");
}

template <class Read>
std::string read_string(const Handle& type, Read read) {
  constexpr std::size_t kLongestText = std::size_t{1} << 30;
  if (H5Tget_class(type.id()) != H5T_STRING || H5Tis_variable_str(type.id()) != 0 ||
      H5Tget_size(type.id()) > kLongestText) {
    throw Error("it has something else in place of a fixed-length string of at most 1 GiB");
  }
  std::string text(H5Tget_size(type.id()), '\0');
  check(read(text.data()));
  if (text.ends_with('\0')) text.pop_back();
  return text;
}

// Without times, equal states give equal files.
Handle creation_properties(hid_t kind) {
  Handle properties(H5Pcreate(kind));
  check(H5Pset_obj_track_times(properties.id(), false));
  return properties;
}

Handle access_properties() {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // Locks fail on some parallel file systems, and a checkpoint never changes once it has its name.
#if H5_VERSION_GE(1, 12, 1) || (H5_VERSION_GE(1, 10, 7) && !H5_VERSION_GE(1, 11, 0))
  check(H5Pset_file_locking(access.id(), false, true));
#endif
  return access;
}

// All ranks are going to write this file, so spread it over the servers. Lustre takes its layout from the
// hints at creation; a file system ignores those that are not meant for it.
void use_mpi_io(const Handle& access, Index file_bytes) {
  constexpr Index kBytesPerServer = Index{256} << 20;
  const Index servers = std::clamp<Index>(file_bytes / kBytesPerServer, 1, 128);
  MPI_Info hints = MPI_INFO_NULL;
  MPI_Info_create(&hints);
  MPI_Info_set(hints, "striping_factor", std::to_string(servers).c_str());
  MPI_Info_set(hints, "striping_unit", "4194304");
  MPI_Info_set(hints, "IBM_largeblock_io", "true");
  const herr_t result = H5Pset_fapl_mpio(access.id(), MPI_COMM_SELF, hints);
  MPI_Info_free(&hints);
  check(result);
}

Handle create_dataset(const Handle& file, const std::string& path, hid_t type, const Handle& space) {
  // Groups that HDF5 created on the way would hold times.
  for (std::size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    const std::string group = path.substr(0, end);
    if (check(H5Lexists(file.id(), group.c_str(), H5P_DEFAULT)) != 0) continue;
    const Handle creation = creation_properties(H5P_GROUP_CREATE);
    Handle(H5Gcreate2(file.id(), group.c_str(), H5P_DEFAULT, creation.id(), H5P_DEFAULT)).close();
  }
  const Handle creation = creation_properties(H5P_DATASET_CREATE);
  check(H5Pset_layout(creation.id(), H5D_CONTIGUOUS));
  check(H5Pset_alloc_time(creation.id(), H5D_ALLOC_TIME_EARLY));
  check(H5Pset_fill_time(creation.id(), H5D_FILL_TIME_NEVER));
  return Handle(
      H5Dcreate2(file.id(), path.c_str(), type, space.id(), H5P_DEFAULT, creation.id(), H5P_DEFAULT));
}

}  // namespace

Handle::Handle(hid_t id) : id_(check(id)) {}

Handle::~Handle() {
  if (id_ != H5I_INVALID_HID) H5Idec_ref(id_);
}

void Handle::close() { check(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID))); }

Handle create_file(const std::filesystem::path& path, FileSize size) {
  const Handle access = access_properties();
  // The oldest format that checksums its metadata, and so the one that most tools read.
  check(H5Pset_libver_bounds(access.id(), H5F_LIBVER_V18, H5F_LIBVER_V18));
  // In one piece at the front, a reader gets it all with one request to the file system.
  check(H5Pset_meta_block_size(access.id(), size.metadata_bytes));
  // Else a text of odd length would leave no element of a tensor on a block boundary, for direct writes.
  check(H5Pset_alignment(access.id(), /*threshold=*/65536, /*alignment=*/64));
  // MPI-IO would take all that precedes a colon for the name of a file system.
  if (path.string().find(':') == std::string::npos) use_mpi_io(access, size.total_bytes);

  const Handle creation = creation_properties(H5P_FILE_CREATE);
  constexpr unsigned kAttributesInHeader = 64;
  check(H5Pset_attr_phase_change(creation.id(), kAttributesInHeader, kAttributesInHeader));
  return Handle(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, creation.id(), access.id()));
}

Handle open_file(const std::filesystem::path& path) {
  const Handle access = access_properties();
  return Handle(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access.id()));
}

bool has_attribute(const Handle& object, const char* name) {
  return check(H5Aexists(object.id(), name)) != 0;
}

template <class T>
void write_attribute(const Handle& object, const char* name, const T& value) {
  const auto write = [&](hid_t type, const void* data) {
    const Handle space(H5Screate(H5S_SCALAR));
    const Handle attribute(H5Acreate2(object.id(), name, type, space.id(), H5P_DEFAULT, H5P_DEFAULT));
    check(H5Awrite(attribute.id(), type, data));
  };
  if constexpr (std::is_same_v<T, std::string>) {
    write(text_type(value).id(), value.c_str());
  } else {
    write(number_type<T>(), &value);
  }
}

template <class T>
T read_attribute(const Handle& object, const char* name) {
  const Handle attribute(H5Aopen(object.id(), name, H5P_DEFAULT));
  require_scalar(Handle(H5Aget_space(attribute.id())));
  if constexpr (std::is_same_v<T, std::string>) {
    const Handle type(H5Aget_type(attribute.id()));
    return read_string(type, [&](char* text) { return H5Aread(attribute.id(), type.id(), text); });
  } else {
    T value{};
    check(H5Aread(attribute.id(), number_type<T>(), &value));
    return value;
  }
}

template <class T>
Handle create_array(const Handle& file, const std::string& path, std::span<const Index> shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
  return create_dataset(file, path, number_type<T>(), space);
}

Handle create_text(const Handle& file, const std::string& path, const std::string& text) {
  const Handle type = text_type(text);
  Handle dataset = create_dataset(file, path, type.id(), Handle(H5Screate(H5S_SCALAR)));
  check(H5Dwrite(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, text.c_str()));
  return dataset;
}

bool has_dataset(const Handle& file, const char* name) {
  return check(H5Lexists(file.id(), name, H5P_DEFAULT)) != 0;
}

Handle open_dataset(const Handle& file, const std::string& path) {
  return Handle(H5Dopen2(file.id(), path.c_str(), H5P_DEFAULT));
}

std::string read_text(const Handle& dataset) {
  require_scalar(Handle(H5Dget_space(dataset.id())));
  const Handle type(H5Dget_type(dataset.id()));
  return read_string(type, [&](char* text) {
    return H5Dread(dataset.id(), type.id(), H5S_ALL, H5S_ALL, H5P_DEFAULT, text);
  });
}

std::vector<Index> shape_of(const Handle& dataset) {
  const Handle space(H5Dget_space(dataset.id()));
  std::vector<hsize_t> extents(check(H5Sget_simple_extent_ndims(space.id())));
  check(H5Sget_simple_extent_dims(space.id(), extents.data(), nullptr));
  return {extents.begin(), extents.end()};
}

template <class T>
std::optional<Index> offset_of(const Handle& dataset) {
  const Handle type(H5Dget_type(dataset.id()));
  const Handle space(H5Dget_space(dataset.id()));
  if (check(H5Tequal(type.id(), number_type<T>())) == 0) return std::nullopt;
  if (H5Sget_simple_extent_npoints(space.id()) == 0) return 0;
  const haddr_t offset = H5Dget_offset(dataset.id());
  if (offset == HADDR_UNDEF) return std::nullopt;
  return static_cast<Index>(offset);
}

template void write_attribute(const Handle&, const char*, const Index&);
template void write_attribute(const Handle&, const char*, const std::uint64_t&);
template void write_attribute(const Handle&, const char*, const double&);
template void write_attribute(const Handle&, const char*, const std::string&);
template Index read_attribute(const Handle&, const char*);
template std::uint64_t read_attribute(const Handle&, const char*);
template double read_attribute(const Handle&, const char*);
template std::string read_attribute(const Handle&, const char*);
template Handle create_array<float>(const Handle&, const std::string&, std::span<const Index>);
template Handle create_array<Bfloat16>(const Handle&, const std::string&, std::span<const Index>);
template Handle create_array<Float16>(const Handle&, const std::string&, std::span<const Index>);
template Handle create_array<std::uint64_t>(const Handle&, const std::string&, std::span<const Index>);
template std::optional<Index> offset_of<float>(const Handle&);
template std::optional<Index> offset_of<Bfloat16>(const Handle&);
template std::optional<Index> offset_of<Float16>(const Handle&);
template std::optional<Index> offset_of<std::uint64_t>(const Handle&);

}  // namespace lockstep::store::hdf5
