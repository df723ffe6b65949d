// Answers each FUSE request from the working directory. A node is an inode number and its last known path.
#pragma once
#include <dirent.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include <cstring>
#include <unordered_map>
#include <utility>

#include "faultfs-weather.h"

constexpr unsigned kMaxTransfer = 64 * 1024;

struct Filesystem {
  Weather weather;
  bool hasXattrs = true;
  bool hasInodes = true;
  uint64_t cacheSeconds = 1;
  std::mutex mutex;
  std::unordered_map<uint64_t, std::string> paths{{FUSE_ROOT_ID, "."}};
};

// One request. A failure is thrown as its errno.
class Call {
 public:
  Call(Filesystem& fs, const char* request, char* reply)
      : fs_(fs),
        header_(*reinterpret_cast<const fuse_in_header*>(request)),
        in_(request + sizeof header_),
        out_(reply) {
    path_ = pathOf(header_.nodeid);
  }

  // Returns the size of the reply, or a negative errno.
  long answer() {
    const char* path = path_.c_str();
    switch (header_.opcode) {
      case FUSE_INIT:
        return init();
      case FUSE_LOOKUP:
        return entry(gate("lookup", child(path_)));
      case FUSE_GETATTR:
        return attributes(gate("getattr", path_));
      case FUSE_SETATTR:
        return setAttributes();
      case FUSE_GETXATTR:
      case FUSE_LISTXATTR:
      case FUSE_SETXATTR:
      case FUSE_REMOVEXATTR:
        return fs_.hasXattrs ? xattr() : -EOPNOTSUPP;
      case FUSE_OPENDIR:
        return opened(open(path, O_RDONLY | O_DIRECTORY));
      case FUSE_READDIR:
        return readDirectory();
      case FUSE_OPEN:
        return opened(open(gate("open", path_).c_str(), int(take<fuse_open_in>().flags) & O_ACCMODE));
      case FUSE_RELEASE:
      case FUSE_RELEASEDIR:
        return must(close(int(take<fuse_release_in>().fh)));
      case FUSE_FSYNC:
      case FUSE_FSYNCDIR:
        return gate("fsync", path_), 0;
      case FUSE_READLINK:
        return must(readlink(path, out_, kMaxTransfer));
      case FUSE_STATFS:
        return space();
      case FUSE_READ: {
        const auto& in = take<fuse_read_in>();
        gate("read", path_);
        return must(pread(int(in.fh), out_, std::min(in.size, kMaxTransfer), off_t(in.offset)));
      }
      case FUSE_WRITE: {
        const auto& in = take<fuse_write_in>();
        return put(fuse_write_out{uint32_t(must(pwrite(int(in.fh), in_, in.size, off_t(in.offset)))), 0});
      }
      case FUSE_MKNOD: {
        const auto& in = take<fuse_mknod_in>();
        const std::string made = gate("create", child(path_));
        return must(mknod(made.c_str(), in.mode, in.rdev)), created(made);
      }
      case FUSE_MKDIR: {
        const auto& in = take<fuse_mkdir_in>();
        const std::string made = gate("create", child(path_));
        return must(mkdir(made.c_str(), in.mode)), created(made);
      }
      case FUSE_UNLINK:
        return must(unlink(gate("remove", child(path_)).c_str()));
      case FUSE_RMDIR:
        return must(rmdir(gate("remove", child(path_)).c_str()));
      default:
        return -ENOSYS;
    }
  }

 private:
  template <typename T>
  const T& take(size_t size = sizeof(T)) {
    return *reinterpret_cast<const T*>(std::exchange(in_, in_ + size));
  }

  const char* takeText() { return std::exchange(in_, in_ + std::strlen(in_) + 1); }

  template <typename T>
  long put(const T& value) {
    std::memcpy(out_, &value, sizeof value);
    return sizeof value;
  }

  static long must(long result) {
    if (result < 0) throw int(errno);
    return result;
  }

  std::string gate(std::string_view op, std::string path) {
    if (const int error = fs_.weather.pass(op, path)) throw error;
    return path;
  }

  std::string pathOf(uint64_t node) {
    const std::lock_guard lock(fs_.mutex);
    return fs_.paths[node];
  }

  std::string child(const std::string& parent) { return (parent == "." ? "" : parent + "/") + takeText(); }

  fuse_attr attributesOf(const std::string& path) const {
    struct stat st {};
    must(lstat(path.c_str(), &st));
    return {fs_.hasInodes ? st.st_ino : std::hash<std::string>()(path) >> 8U,
            uint64_t(st.st_size),
            uint64_t(st.st_blocks),
            uint64_t(st.st_atim.tv_sec),
            uint64_t(st.st_mtim.tv_sec),
            uint64_t(st.st_ctim.tv_sec),
            uint32_t(st.st_atim.tv_nsec),
            uint32_t(st.st_mtim.tv_nsec),
            uint32_t(st.st_ctim.tv_nsec),
            st.st_mode,
            uint32_t(st.st_nlink),
            st.st_uid,
            st.st_gid,
            uint32_t(st.st_rdev),
            uint32_t(st.st_blksize),
            0};
  }

  long init() {
    const auto& in = take<fuse_init_in>();
    fuse_init_out out{};
    out.major = FUSE_KERNEL_VERSION;
    out.minor = FUSE_KERNEL_MINOR_VERSION;
    // Without PARALLEL_DIROPS the kernel takes the lookups of one directory in turn, which NFS does not.
    out.flags = in.flags & (FUSE_PARALLEL_DIROPS | FUSE_HANDLE_KILLPRIV | FUSE_BIG_WRITES);
    out.max_readahead = out.max_write = kMaxTransfer;
    out.max_background = out.congestion_threshold = 256;
    return put(out);
  }

  long attributes(const std::string& path) {
    return put(fuse_attr_out{fs_.cacheSeconds, 0, 0, attributesOf(path)});
  }

  long entry(const std::string& path) {
    const fuse_attr attr = attributesOf(path);
    const uint64_t node = attr.ino + FUSE_ROOT_ID;
    const std::lock_guard lock(fs_.mutex);
    fs_.paths[node] = path;
    return put(fuse_entry_out{node, 0, fs_.cacheSeconds, fs_.cacheSeconds, 0, 0, attr});
  }

  long created(const std::string& path) {
    const bool inheritsGroup = attributesOf(path_).mode & S_ISGID;
    must(lchown(path.c_str(), header_.uid, inheritsGroup ? -1 : header_.gid));
    return entry(path);
  }

  long opened(int fd) { return put(fuse_open_out{uint64_t(must(fd)), 0, 0}); }

  long setAttributes() {
    const auto& in = take<fuse_setattr_in>();
    const bool chowns = in.valid & (FATTR_UID | FATTR_GID);
    const int error = fs_.weather.pass(chowns ? "chown" : in.valid & FATTR_MODE ? "chmod" : "setattr", path_);
    if (error != 0) return error == Weather::kIgnore ? attributes(path_) : -error;
    const char* path = path_.c_str();
    if (chowns) must(lchown(path, in.valid & FATTR_UID ? in.uid : -1, in.valid & FATTR_GID ? in.gid : -1));
    if (in.valid & FATTR_MODE) must(chmod(path, in.mode));
    if (in.valid & FATTR_SIZE) must(truncate(path, off_t(in.size)));
    return attributes(path_);
  }

  long xattr() {
    const char* path = path_.c_str();
    if (header_.opcode == FUSE_REMOVEXATTR)
      return must(lremovexattr(gate("removexattr", path_).c_str(), takeText()));
    if (header_.opcode == FUSE_SETXATTR) {
      const auto& in = take<fuse_setxattr_in>(FUSE_COMPAT_SETXATTR_IN_SIZE);
      const char* name = takeText();
      return must(lsetxattr(gate("setxattr", path_).c_str(), name, in_, in.size, int(in.flags)));
    }
    const uint32_t room = std::min(take<fuse_getxattr_in>().size, kMaxTransfer);
    gate("getxattr", path_);
    const long size = must(header_.opcode == FUSE_GETXATTR ? lgetxattr(path, in_, out_, room)
                                                           : llistxattr(path, out_, room));
    return room == 0 ? put(fuse_getxattr_out{uint32_t(size), 0}) : size;
  }

  long readDirectory() {
    const auto& in = take<fuse_read_in>();
    const size_t room = std::min(in.size, kMaxTransfer);
    std::vector<char> listing(room);
    must(lseek(int(in.fh), off_t(in.offset), SEEK_SET));
    const long length = must(getdents64(int(in.fh), listing.data(), room));
    // NFS learns of a directory's end with its last names, so the empty read is free.
    if (length > 0) gate("readdir", path_);
    size_t used = 0;
    for (long at = 0; at < length;) {
      const auto* from = reinterpret_cast<const dirent64*>(&listing[at]);
      const fuse_dirent to{fs_.hasInodes ? from->d_ino : UINT32_MAX, uint64_t(from->d_off),
                           uint32_t(std::strlen(from->d_name)), from->d_type};
      if (used + FUSE_DIRENT_SIZE(&to) > room) break;
      std::memcpy(out_ + used, &to, FUSE_NAME_OFFSET);
      std::memcpy(out_ + used + FUSE_NAME_OFFSET, from->d_name, to.namelen);
      used += FUSE_DIRENT_SIZE(&to);
      at += from->d_reclen;
    }
    return long(used);
  }

  long space() {
    struct statvfs st {};
    must(statvfs(gate("statfs", path_).c_str(), &st));
    return put(fuse_statfs_out{{st.f_blocks,
                                st.f_bfree,
                                st.f_bavail,
                                st.f_files,
                                st.f_ffree,
                                uint32_t(st.f_bsize),
                                uint32_t(st.f_namemax),
                                uint32_t(st.f_frsize),
                                0,
                                {}}});
  }

  Filesystem& fs_;
  const fuse_in_header& header_;
  const char* in_;
  char* out_;
  std::string path_;
};
