#include <random>
#include <thread>

#include "ops/label.h"
#include "ops/root/root.h"
#include "ops/write/inode_map.h"
#include "test/harness.h"

namespace test {
namespace {

unsigned modeOf(const fs::path& path) {
  return static_cast<unsigned>(fs::status(path).permissions());
}

TEST(writesEachInodeOnce) {
  const uint64_t inodes = fill(home, 20, 50);
  for (int file = 0; file < 50; ++file) {
    const fs::path original = home / "d0" / ("f" + std::to_string(file));
    fs::permissions(original, fs::perms(file % 2 == 0 ? 04755 : 04757));
    for (const char* other : {"d1", "d9"})
      fs::create_hard_link(original, home / other / std::to_string(file));
  }
  expect(Job(home).countDiffering() == inodes + 1);
  expect(Job(home).prepare().counters.changed.total() == inodes);
  expect(Job(home).countDiffering() == 1);
  expect(modeOf(home / "d1/0") == 04775 && modeOf(home / "d1/1") == 04777 && modeOf(home / "d5") == 02775);
}

TEST(failsInodesWithANameOutside) {
  fill(home / "outside", 1, 1050);
  fs::copy(home / "outside", home / "tree",
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
  Job job(home / "tree");
  job.prepare();
  expect(job.counters.failures.count() == 1050 && job.counters.failures.items().size() == 1000);
  expect(modeOf(home / "outside/d0/f7") == 0644);
}

TEST(writesNothingUntilTheGateOpens) {
  const uint64_t names = fill(home, 10, 10);
  Job job(home);
  std::jthread stopper;
  job.onFirstWrite = [&] { stopper = std::jthread([&] { job.stop.request(); }); };
  job.prepare();
  expect(Job(home).countDiffering() == names + 1);
}

TEST(survivesATreeThatChanges) {
  fill(home, 8, 40);
  const std::jthread tenant([&](const std::stop_token& done) {
    for (std::error_code ignored; !done.stop_requested();) {
      fill(home / "churn", 4, 4);
      fs::create_hard_link(home / "d0/f0", home / "churn/link", ignored);
      fs::rename(home / "d1", home / "d2/moved", ignored);
      fs::remove_all(home / "churn", ignored);
      fs::rename(home / "d2/moved", home / "d1", ignored);
    }
  });
  for (int walk = 0; walk < 40; ++walk) {
    fs::permissions(home / "d0/f0", fs::perms(0600));
    Job job(home);
    job.pacing.callsPerSecond = walk % 4 == 0 ? 200000 : 0;
    expect(job.prepare().counters.failures.count() == 0);
  }
}

TEST(locksShowToParentsAndChildren) {
  fill(home / "tree", 2, 0);
  const auto writersOf = [&](const std::vector<std::string>& names) {
    return ops::Root(home, names).inspect().otherWriters.size();
  };
  ops::Root writer(home, {"tree", "d0"});
  writer.lock();
  expect(writersOf({"tree"}) == 1 && writersOf({"tree", "d0"}) == 1 && writersOf({"tree", "d1"}) == 0);
  writer.unlock();
  expect(writersOf({"tree"}) == 0);
}

TEST(inodeMapAgreesWithAnOrderedMap) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  ops::InodeMap<unsigned> map;
  std::map<std::pair<uint64_t, uint64_t>, unsigned> model;
  for (int step = 0; step < 100000; ++step) {
    const sys::InodeId id{random() % 2, random() % 5000};
    const bool keeps = random() % 3 != 0;
    map.update(id, [&](unsigned& count, bool isNew) {
      expect(isNew == (count == 0) && ++count == ++model[{id.dev, id.ino}]);
      return keeps;
    });
    if (!keeps) model.erase({id.dev, id.ino});
  }
  while (map.size() > 0) {
    for (const auto& [id, count] : map.take(100)) expect(model.extract({id.dev, id.ino}).mapped() == count);
  }
  expect(model.empty());
}

TEST(parsesDamagedLabelsSafely) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  const std::string alphabet("sc0129:,.-\0\xff", 12);
  int accepted = 0;
  for (int round = 0; round < 30000; ++round) {
    std::string text = "u:r:t:s0:c1,c5.c9-s1:c0.c1023";
    for (unsigned edits = random() % 3; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 3, random() % 3, alphabet[random() % alphabet.size()]);
    }
    const auto canonical = ops::canonicalLabel(text);
    if (!canonical) continue;
    ++accepted;
    expect(ops::canonicalLabel(*canonical) == canonical && ops::labelsAgree(text, *canonical));
  }
  expect(accepted > 1000 && accepted < 29000);
}

}  // namespace
}  // namespace test
