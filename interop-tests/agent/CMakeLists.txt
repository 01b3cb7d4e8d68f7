# accl-agent, against an ACCL that you have built. See docs/conformance.md.
cmake_minimum_required(VERSION 3.16)
project(accl-agent CXX)

set(ACCL_ROOT "$ENV{ACCL_ROOT}" CACHE STRING "Where ACCL is: its install, or its source and build folders")

# Adds the folder of `header` to the include path. The other arguments are places below a root.
function(use_header header need)
  string(MAKE_C_IDENTIFIER "DIR_OF_${header}" folder)
  find_path(${folder} ${header} HINTS ${ACCL_ROOT} $ENV{XILINX_XRT} PATH_SUFFIXES include ${ARGN})
  if(${folder})
    target_include_directories(accl-agent SYSTEM PRIVATE ${${folder}})
  elseif(need STREQUAL "required")
    message(FATAL_ERROR "${header} was not found. Set ACCL_ROOT, and source XRT's setup.sh.")
  endif()
endfunction()

function(use_library name need)
  find_library(LIBRARY_${name} ${name} HINTS ${ACCL_ROOT} $ENV{XILINX_XRT} PATH_SUFFIXES lib ${ARGN})
  if(LIBRARY_${name})
    target_link_libraries(accl-agent PRIVATE ${LIBRARY_${name}})
  elseif(need STREQUAL "required")
    message(FATAL_ERROR "lib${name} was not found. Set ACCL_ROOT, and source XRT's setup.sh.")
  endif()
endfunction()

add_executable(accl-agent easynet.cpp main.cpp rank.cpp start.cpp)
target_compile_features(accl-agent PRIVATE cxx_std_17)
target_compile_options(accl-agent PRIVATE -Wall -Wextra)

use_header(accl.hpp required driver/xrt/include)
use_header(accl_network_utils.hpp required driver/utils/accl_network_utils/include)
use_header(zmq_client.h required test/model/zmq)
use_header(xrt/xrt_device.h required xrt include/xrt)
use_header(json/json.h required jsoncpp)
# ACCL's headers include these, unless it was built without VNx or Coyote.
use_header(vnx/cmac.hpp optional test/refdesigns/xup_vitis_network_example/xrt_host_api/include)
use_header(cProcess.hpp optional test/refdesigns/Coyote/sw/include)

use_library(accl_network_utils optional)
use_library(vnx optional vnx vnx/lib)
use_library(accl required xrt/lib driver/xrt/lib)
foreach(name xrt_coreutil zmq jsoncpp uuid)
  use_library(${name} required)
endforeach()

find_package(Threads REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
target_link_libraries(accl-agent PRIVATE Threads::Threads MPI::MPI_CXX)

add_executable(accl-mpi-endpoints mpi_endpoints.cpp)
target_compile_features(accl-mpi-endpoints PRIVATE cxx_std_17)
target_compile_options(accl-mpi-endpoints PRIVATE -Wall -Wextra)
target_link_libraries(accl-mpi-endpoints PRIVATE Threads::Threads MPI::MPI_CXX)
