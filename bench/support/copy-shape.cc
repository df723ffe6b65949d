// Copies a tree's names, types, permissions and sizes, but not its data. A file's blocks are allocated and
// left unwritten, so the inodes lie on the disk as they would among real data, while a sparse image stays
// small.
//
// usage: copy-shape SOURCE TARGET MOST_ENTRIES
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>

namespace {

namespace fs = std::filesystem;

void allocate(const fs::path& path, off_t size, mode_t mode) {
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (fd < 0 || (size > 0 && fallocate(fd, 0, 0, size) != 0) || close(fd) != 0) {
    throw std::system_error(errno, std::generic_category(), path);
  }
}

void copyShape(const fs::path& source, const fs::path& target, unsigned long entriesLeft) {
  fs::create_directories(target);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(source)) {
    if (entriesLeft-- == 0) return;
    const fs::path copy = target / entry.path().lexically_relative(source);
    if (entry.is_symlink()) {
      fs::copy_symlink(entry, copy);
    } else if (entry.is_directory()) {
      fs::create_directory(copy, entry);
    } else if (entry.is_regular_file()) {
      allocate(copy, static_cast<off_t>(entry.file_size()),
               static_cast<mode_t>(entry.status().permissions()));
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fputs("usage: copy-shape SOURCE TARGET MOST_ENTRIES\n", stderr);
    return 2;
  }
  copyShape(argv[1], argv[2], std::stoul(argv[3]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "copy-shape: %s\n", error.what());
  return 1;
}
