# What the GPU program needs beside a CUDA Kokkos. It defines lockstep_cudnn and lockstep_nccl if they are found.
find_package(CUDAToolkit 11.0 REQUIRED)

option(LOCKSTEP_CUDNN "Use cuDNN's fused attention, if cuDNN 9 and its C++ front end are found" ON)
option(LOCKSTEP_NCCL "Send messages between GPUs by NCCL, if it is found" ON)

set(hints ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR})
foreach(name CUDNN_ROOT CUDNN_FRONTEND_ROOT NCCL_ROOT)
  list(PREPEND hints ${${name}} $ENV{${name}})
endforeach()

# cudnn_graph.h came with version 9.
find_path(LOCKSTEP_CUDNN_INCLUDE cudnn_graph.h HINTS ${hints} PATH_SUFFIXES include)
find_path(LOCKSTEP_CUDNN_FRONTEND cudnn_frontend.h HINTS ${hints} PATH_SUFFIXES include)
find_library(LOCKSTEP_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${hints} PATH_SUFFIXES lib lib64)
if(LOCKSTEP_CUDNN AND LOCKSTEP_CUDNN_INCLUDE AND LOCKSTEP_CUDNN_FRONTEND AND LOCKSTEP_CUDNN_LIBRARY)
  add_library(lockstep_cudnn INTERFACE)
  target_include_directories(lockstep_cudnn SYSTEM INTERFACE ${LOCKSTEP_CUDNN_INCLUDE} ${LOCKSTEP_CUDNN_FRONTEND})
  target_compile_definitions(lockstep_cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(lockstep_cudnn INTERFACE ${LOCKSTEP_CUDNN_LIBRARY} CUDA::nvrtc CUDA::cuda_driver)
elseif(LOCKSTEP_CUDNN)
  message(WARNING "cuDNN 9 or its C++ front end was not found, so attention takes the portable kernels, which are "
                  "several times slower. Set CUDNN_ROOT and CUDNN_FRONTEND_ROOT, or LOCKSTEP_CUDNN=OFF.")
endif()

find_path(LOCKSTEP_NCCL_INCLUDE nccl.h HINTS ${hints} PATH_SUFFIXES include)
find_library(LOCKSTEP_NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${hints} PATH_SUFFIXES lib lib64)
if(LOCKSTEP_NCCL AND LOCKSTEP_NCCL_INCLUDE AND LOCKSTEP_NCCL_LIBRARY)
  add_library(lockstep_nccl INTERFACE)
  target_include_directories(lockstep_nccl SYSTEM INTERFACE ${LOCKSTEP_NCCL_INCLUDE})
  target_link_libraries(lockstep_nccl INTERFACE ${LOCKSTEP_NCCL_LIBRARY} CUDA::cudart)
elseif(LOCKSTEP_NCCL)
  message(WARNING "NCCL was not found, so messages between GPUs go through MPI. Set NCCL_ROOT, or LOCKSTEP_NCCL=OFF.")
endif()
