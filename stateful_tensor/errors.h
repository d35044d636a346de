#pragma once

#include <stdexcept>

#include <twinmem/stateful_tensor/export.h>

namespace twinmem {

/// The base of every error that twinmem raises. A call that throws has lost no data.
class TWINMEM_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument that cannot be used, such as a size that does not parse.
class TWINMEM_API InvalidArgumentError : public Error {
 public:
  using Error::Error;
};

/// A call that the present state of a tensor, manager or runtime does not allow.
class TWINMEM_API StateError : public Error {
 public:
  using Error::Error;
};

/// What is needed at once does not fit within a device limit.
class TWINMEM_API OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// The host limit, or the machine's RAM, cannot hold what must leave the device.
class TWINMEM_API HostMemoryError : public Error {
 public:
  using Error::Error;
};

/// The disk below the host is full, or a read or a write has failed.
class TWINMEM_API DiskError : public HostMemoryError {
 public:
  using HostMemoryError::HostMemoryError;
};

/// A policy failed or gave an answer that cannot be carried out.
class TWINMEM_API PolicyError : public Error {
 public:
  using Error::Error;
};

/// The device is missing, or refused an operation.
class TWINMEM_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace twinmem
