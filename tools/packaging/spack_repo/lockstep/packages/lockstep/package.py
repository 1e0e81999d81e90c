from pathlib import Path

from spack.package import depends_on, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage


class Lockstep(CMakePackage):
    """Trains and runs transformer models on HPC clusters. This recipe builds the CPU program."""

    # The checkout that holds this file.
    git = Path(__file__).resolve().parents[6].as_uri()

    version("main", branch="main")

    variant("arrow", default=True, description="Read Parquet and CSV files")
    variant("tools", default=True, description="Python and its packages, for lockstep-report and the like")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.21:", type="build")
    depends_on("mpi")
    depends_on("hdf5@1.10:+mpi")
    depends_on("kokkos@4:+openmp~cuda~rocm~sycl")
    depends_on("arrow@21:+csv+ipc+parquet+brotli+lz4+snappy+zlib+zstd", when="+arrow")
    depends_on("boost+program_options")
    depends_on("fmt@9:")
    depends_on("highway@1:")
    depends_on("icu4c@60:")
    depends_on("libarchive@3.3.3: compression=bz2lib,lzma,zlib,zstd")
    depends_on("liburing")
    depends_on("nlohmann-json@3.11:")
    depends_on("protozero", type="build")
    depends_on("zlib-api")
    depends_on("googletest+gmock", type="test")
    depends_on("python@3.10:", type=("build", "run"), when="+tools")
    depends_on("py-h5py@3:", type="run", when="+tools")
    depends_on("py-matplotlib@3.6:", type="run", when="+tools")
    depends_on("py-numpy@1.23:", type="run", when="+tools")

    def cmake_args(self) -> list[str]:
        return [
            self.define("LOCKSTEP_TESTS", self.run_tests),
            self.define_from_variant("LOCKSTEP_ARROW", "arrow"),
            self.define("MPI_CXX_COMPILER", self.spec["mpi"].mpicxx),
            self.define("HDF5_ROOT", self.spec["hdf5"].prefix),
        ]
