#pragma once

#include <coterie/tensor/tensor.hpp>

#include <string>

/// Reads an array of bytes in IDX, the format of MNIST, gzipped or not. Throws `std::runtime_error`, naming the file.
coterie::Tensor load_idx(const std::string& path);
