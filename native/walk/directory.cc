#include "walk/directory.h"

#include <fcntl.h>

#include <cerrno>
#include <vector>

#include "sys/open.h"

namespace walk {

Directory::Directory(DirectoryCache& cache, std::shared_ptr<Directory> parent, std::string name,
                     uint64_t listedIno, const sys::Stat& stat, const Excludes* excludes)
    : cursor{.reader = {stat.modifiedNs, cache.storage_}, .through = {}, .seen = {}},
      cache_(cache),
      parent_(std::move(parent)),
      name_(std::move(name)),
      listedIno_(listedIno),
      id_(stat.id),
      depth_(parent_ ? parent_->depth_ + 1 : 0),
      excludes_(excludes) {}

Directory::~Directory() {
  {
    Handle closedAfterUnlock;
    const std::lock_guard lock(cache_.mutex_);
    closedAfterUnlock = cache_.release(*this);
  }
  // The outermost destructor frees the chain of ancestors in a loop; recursion would overflow the stack.
  thread_local std::shared_ptr<Directory>* nextToFree = nullptr;
  if (nextToFree != nullptr) {
    *nextToFree = std::move(parent_);
    return;
  }
  std::shared_ptr<Directory> next = std::move(parent_);
  nextToFree = &next;
  while (next) std::exchange(next, nullptr).reset();
  nextToFree = nullptr;
}

bool Directory::isRemote() const {
  return cache_.storage_.isRemote;
}

std::string Directory::pathOf(std::string_view name) const {
  std::vector<std::string_view> names;
  if (!name.empty()) names.push_back(name);
  for (const Directory* at = this; at->parent_; at = at->parent_.get()) names.emplace_back(at->name_);
  if (names.empty()) return ".";
  std::string path(names.back());
  for (size_t left = names.size() - 1; left > 0; --left) path.append("/").append(names[left - 1]);
  return path;
}

Handle DirectoryCache::release(Directory& directory) {
  if (directory.handle_ && directory.depth_ > 0) recentFirst_.erase(directory.place_);
  return std::exchange(directory.handle_, nullptr);
}

void DirectoryCache::trim(size_t size) {
  std::vector<Handle> closedAfterUnlock;
  const std::lock_guard lock(mutex_);
  while (recentFirst_.size() > size) closedAfterUnlock.push_back(release(*recentFirst_.back()));
}

void DirectoryCache::keep(Directory& directory, const Handle& handle) {
  const size_t room = budget_.openDirectories();
  {
    const std::lock_guard lock(mutex_);
    if (directory.handle_) return;
    if (directory.depth_ > 0) directory.place_ = recentFirst_.insert(recentFirst_.begin(), &directory);
    directory.handle_ = handle;
    if (recentFirst_.size() <= room) return;
  }
  trim(room);
}

int DirectoryCache::openChild(int parent, const char* name, sys::Fd& out) {
  int error = sys::openDirectory(parent, name, out);
  if (error == EMFILE || error == ENFILE) {
    trim(0);
    error = sys::openDirectory(parent, name, out);
  }
  if (error == 0 && !readsAhead_) posix_fadvise(out.get(), 0, 0, POSIX_FADV_RANDOM);
  return error;
}

// ENOENT if the name leads elsewhere, and EXDEV if a mount hides what it leads to.
int DirectoryCache::openIfSame(int parent, const std::string& name, sys::InodeId id, sys::Fd& out) {
  sys::Stat stat;
  int error = openChild(parent, name.c_str(), out);
  if (error == 0) error = sys::stat(sys::Target::open(out.get()), stat);
  if (error != 0) return error == ENOTDIR || error == ELOOP ? ENOENT : error;
  if (stat.isMountRoot) return EXDEV;
  return stat.id == id ? 0 : ENOENT;
}

int DirectoryCache::reopen(int parent, const Directory& directory, sys::Fd& out) {
  constexpr int kMostRenames = 64;
  int error = openIfSame(parent, directory.name_, directory.id_, out);
  // A server's inode numbers may not last, so there the walker starts the directory anew instead.
  for (int renames = 0; error == ENOENT && !storage_.isRemote; ++renames) {
    if (renames == kMostRenames) return EAGAIN;
    std::string name;
    out = {};
    error = sys::NameReader(0, storage_).readAfresh(parent, [&](const sys::Name& listed) {
      if (listed.ino == directory.listedIno_) name = listed.text;
    });
    if (error != 0 || name.empty()) return error != 0 ? error : ENOENT;
    error = openIfSame(parent, name, directory.id_, out);
  }
  return error == EXDEV ? ENOENT : error;
}

int DirectoryCache::acquire(Directory& directory, Handle& out) {
  std::vector<Directory*> closed;
  {
    const std::lock_guard lock(mutex_);
    Directory* open = &directory;
    for (; !open->handle_; open = open->parent_.get()) closed.push_back(open);
    if (open->depth_ > 0) recentFirst_.splice(recentFirst_.begin(), recentFirst_, open->place_);
    out = open->handle_;
  }
  for (; !closed.empty(); closed.pop_back()) {
    Directory& next = *closed.back();
    sys::Fd fd;
    if (const int error = reopen(out->get(), next, fd)) return error;
    out = std::make_shared<const sys::Fd>(std::move(fd));
    // The walk is climbing, so it needs the nearest ancestors next.
    if (closed.size() <= budget_.openDirectories() / 2 + 1) keep(next, out);
  }
  return 0;
}

int verifyInside(int fd, size_t expectedDepth, sys::InodeId root) {
  constexpr size_t kMostLevelsInOneCall = 1024;
  if (expectedDepth == 0) return 0;
  sys::Stat stat;
  if (expectedDepth <= kMostLevelsInOneCall) {
    std::string up = "..";
    for (size_t level = 1; level < expectedDepth; ++level) up += "/..";
    const int error = sys::stat(sys::Target::named(fd, up.c_str()), stat, sys::Freshness::kCached);
    if (error == 0 && stat.id == root) return 0;
  }
  // It is very deep, or it has moved, perhaps only within the tree.
  sys::Fd above;
  for (sys::InodeId last;; last = stat.id) {
    int error = sys::pin(above ? above.get() : fd, "..", above);
    if (error == 0) error = sys::stat(sys::Target::pinned(above.get()), stat, sys::Freshness::kCached);
    if (error != 0) return error;
    if (stat.id == root) return 0;
    if (stat.isMountRoot || stat.id == last) return ENOENT;
  }
}

}  // namespace walk
