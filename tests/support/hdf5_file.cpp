#include "support/hdf5_file.hpp"

#include <stdexcept>

namespace lockstep::testing {
namespace {

hid_t checked(hid_t result, const std::string& name) {
  if (result < 0) throw std::runtime_error("HDF5 cannot read " + name);
  return result;
}

}  // namespace

Hdf5File::Hdf5File(const std::string& path)
    : file_(checked(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT), path)) {}

Hdf5File::~Hdf5File() { H5Fclose(file_); }

template <class T>
std::vector<T> Hdf5File::read(const std::string& dataset, hid_t type) const {
  const hid_t id = checked(H5Dopen2(file_, dataset.c_str(), H5P_DEFAULT), dataset);
  const hid_t space = H5Dget_space(id);
  std::vector<T> values(H5Sget_simple_extent_npoints(space));
  checked(H5Dread(id, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()), dataset);
  H5Sclose(space);
  H5Dclose(id);
  return values;
}

std::vector<float> Hdf5File::floats(const std::string& dataset) const {
  return read<float>(dataset, H5T_NATIVE_FLOAT);
}

std::vector<std::int32_t> Hdf5File::integers(const std::string& dataset) const {
  return read<std::int32_t>(dataset, H5T_NATIVE_INT32);
}

std::string Hdf5File::text(const std::string& attribute) const {
  const hid_t id = checked(H5Aopen(file_, attribute.c_str(), H5P_DEFAULT), attribute);
  const hid_t type = H5Aget_type(id);
  std::string text(H5Tget_size(type), '\0');
  checked(H5Aread(id, type, text.data()), attribute);
  H5Tclose(type);
  H5Aclose(id);
  return text.substr(0, text.find('\0'));
}

std::vector<std::string> Hdf5File::names_in(const std::string& group) const {
  if (H5Lexists(file_, group.c_str(), H5P_DEFAULT) == 0) return {};
  H5G_info_t info;
  checked(H5Gget_info_by_name(file_, group.c_str(), &info, H5P_DEFAULT), group);
  std::vector<std::string> names;
  for (hsize_t link = 0; link < info.nlinks; ++link) {
    std::string name(256, '\0');
    name.resize(H5Lget_name_by_idx(file_, group.c_str(), H5_INDEX_NAME, H5_ITER_INC, link, name.data(),
                                   name.size(), H5P_DEFAULT));
    names.push_back(name);
  }
  return names;
}

}  // namespace lockstep::testing
