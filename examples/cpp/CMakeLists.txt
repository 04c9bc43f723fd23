cmake_minimum_required(VERSION 3.18)
project(score CXX)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)
find_package(nlohmann_json REQUIRED)
# Debian's packages of single OpenCV modules come without a CMake file.
find_path(OPENCV_INCLUDE opencv2/imgproc.hpp PATH_SUFFIXES opencv4 REQUIRED)
find_library(OPENCV_CORE opencv_core REQUIRED)
find_library(OPENCV_IMGPROC opencv_imgproc REQUIRED)
find_path(STB_INCLUDE stb_image.h PATH_SUFFIXES stb REQUIRED)

add_executable(score score.cpp)
target_compile_features(score PRIVATE cxx_std_17)
target_include_directories(score SYSTEM PRIVATE ${OPENCV_INCLUDE} ${STB_INCLUDE})
target_link_libraries(score PRIVATE openvino::runtime nlohmann_json::nlohmann_json ${OPENCV_CORE} ${OPENCV_IMGPROC})
