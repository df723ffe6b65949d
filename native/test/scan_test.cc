// The tests' directory may be the root of an XFS or ext4 filesystem, which is then scanned. Any other is
// walked.
#include "ops/scan/scan.h"

#include <linux/magic.h>
#include <sys/statfs.h>

#include "test/harness.h"

namespace test {
namespace {

// Returns whether the scan did the work.
bool scanOrWalk(Job& job) {
  struct statfs filesystem {};
  expect(fstatfs(job.root.get(), &filesystem) == 0);
  walk::Tree tree = job.tree();
  ops::ScanState state;
  state.mount.emplace();
  state.mount->fsType = filesystem.f_type == XFS_SUPER_MAGIC ? "xfs" : "ext4";
  state.mount->isWholeFilesystem = tree.root.isMountRoot;
  job.desired.guardLinks = false;
  if (ops::prepareByScan(tree, job.desired, job.problems, job.gate, state)) return true;
  ops::prepareBelowRoot(tree, job.desired, job.problems, job.gate);
  ops::prepareRoot(tree, job.desired, job.problems, job.gate);
  return false;
}

TEST(aScanMendsWhatIsWrong) {
  fill(home, 60, 100);
  Job first(home.parent_path());
  scanOrWalk(first);
  expect(Job(home).countDiffering() == 0);

  for (int directory = 0; directory < 60; ++directory) {
    const fs::path path = home / ("d" + std::to_string(directory));
    fs::permissions(path, fs::perms(02755));
    fs::permissions(path / "f7", fs::perms(0644));
  }
  Job second(home.parent_path());
  expect(scanOrWalk(second) == second.tree().root.isMountRoot);
  expect(second.counters.changed.total() == 120 && Job(home).countDiffering() == 0);
}

}  // namespace
}  // namespace test
