// Starts a walk, and gives JavaScript its counters and its report. Nothing crosses for each entry.
#include "addon/background.h"
#include "addon/convert.h"
#include "addon/exports.h"
#include "addon/root_handle.h"
#include "ops/check.h"
#include "ops/prepare.h"
#include "ops/scan/scan.h"
#include "ops/usage.h"

namespace {

struct Walk {
  ops::DesiredState desired;
  walk::Excludes excludes;
  walk::Pacing pacing;
  ops::Pods pods;

  std::shared_ptr<Mailbox> firstWrite;
  sys::Stop stop;
  ops::WriteGate gate{stop, [this] { firstWrite->notify(); }};

  walk::Counters counters;
  ops::Problems problems;
  ops::Differences differences;
  ops::Usage usage;
  ops::ScanState scan;
};

// The tasks. `WalkOrder` in src/platform/native/engine.ts has a member for each, with the fields that it
// reads.
using Task = void (*)(Walk&, walk::Tree&);

void prepareBelow(Walk& walk, walk::Tree& tree) {
  if (ops::prepareByScan(tree, walk.desired, walk.problems, walk.gate, walk.scan)) return;
  ops::prepareBelowRoot(tree, walk.desired, walk.problems, walk.gate);
}

void prepareRoot(Walk& walk, walk::Tree& tree) {
  ops::prepareRoot(tree, walk.desired, walk.problems, walk.gate);
}

void probeGroup(Walk& walk, walk::Tree& tree) {
  ops::probeGroup(tree, walk.desired, walk.gate);
}

template <bool RootOnly>
void check(Walk& walk, walk::Tree& tree) {
  const bool isRootEnough = RootOnly || ops::scanFindsNoDifference(tree, walk.desired, walk.scan);
  ops::check(tree, walk.desired, isRootEnough, walk.problems, walk.differences);
}

void measure(Walk& walk, walk::Tree& tree) {
  const auto scanned = ops::measureByScan(tree, walk.scan);
  walk.usage = scanned ? *scanned : ops::measure(tree);
}

void probeScan(Walk& walk, walk::Tree& tree) {
  ops::probeScan(tree, walk.scan);
}

std::optional<sys::ScannedMount> scannedMountOf(const Napi::Value& value) {
  if (!value.IsObject()) return std::nullopt;
  const auto given = value.As<Napi::Object>();
  return sys::ScannedMount{.fsType = textAt(given, "fsType"),
                           .isWholeFilesystem = flagAt(given, "isWholeFilesystem"),
                           .hasMountsBelow = flagAt(given, "hasMountsBelow"),
                           .isIdMapped = flagAt(given, "isIdMapped"),
                           .sharedOptions = listOf(given.Get("sharedOptions"))};
}

uint64_t nanosecondsOf(const Napi::Value& milliseconds) {
  return static_cast<uint64_t>(milliseconds.As<Napi::Number>().Int64Value()) * std::micro::den;
}

std::vector<uint32_t> idsOf(const Napi::Value& value) {
  if (!value.IsArray()) return {};
  const auto array = value.As<Napi::Array>();
  std::vector<uint32_t> ids(array.Length());
  for (uint32_t at = 0; at < ids.size(); ++at) ids[at] = array.Get(at).As<Napi::Number>().Uint32Value();
  std::ranges::sort(ids);
  return ids;
}

std::vector<ops::User> usersOf(const Napi::Value& value) {
  if (!value.IsArray()) return {};
  const auto array = value.As<Napi::Array>();
  std::vector<ops::User> users(array.Length());
  for (uint32_t at = 0; at < users.size(); ++at) {
    const auto user = array.Get(at).As<Napi::Object>();
    users[at] = {numberAt(user, "uid"), idsOf(user.Get("groups"))};
  }
  return users;
}

ops::Modes modesOf(const std::string& name) {
  if (name == "kubelet") return ops::Modes::kKubelet;
  if (name == "kubelet-read-only") return ops::Modes::kKubeletReadOnly;
  if (name == "keep-private") return ops::Modes::kKeepPrivate;
  if (name == "take-over") return ops::Modes::kTakeOver;
  return name == "needed" ? ops::Modes::kNeeded : ops::Modes::kKeep;
}

const ops::Pods* podsOf(Walk& walk, const Napi::Value& value) {
  if (!value.IsObject()) return nullptr;
  const auto given = value.As<Napi::Object>();
  walk.pods.users = idsOf(given.Get("users"));
  walk.pods.usersAhead = idsOf(given.Get("usersAhead"));
  if (given.Get("since").IsNumber()) walk.pods.sinceNs = nanosecondsOf(given.Get("since"));
  if (const Napi::Value unseen = given.Get("unseen"); unseen.IsObject()) {
    walk.pods.unseenFromNs = nanosecondsOf(unseen.As<Napi::Object>().Get("from"));
    walk.pods.unseenUntilNs = nanosecondsOf(unseen.As<Napi::Object>().Get("until"));
  }
  walk.pods.areRunning = flagAt(given, "areRunning");
  return &walk.pods;
}

void configure(Walk& walk, const Napi::Object& order) {
  walk.desired = {.owner = numberAt(order, "owner"),
                  .replacesOwner = numberAt(order, "replacesOwner"),
                  .group = numberAt(order, "group"),
                  .replacesGroup = numberAt(order, "replacesGroup"),
                  .modes = modesOf(textAt(order, "modes")),
                  .users = usersOf(order.Get("users")),
                  .otherUsers = usersOf(order.Get("otherUsers")),
                  .keptGroups = idsOf(order.Get("keptGroups")),
                  .pods = podsOf(walk, order.Get("pods")),
                  .bornBeforeNs = std::nullopt,
                  .label = textAt(order, "label"),
                  .project = std::nullopt,
                  .guardLinks = flagAt(order, "guardLinks"),
                  .hasMountsBelow = flagAt(order, "hasMountsBelow"),
                  .bestEffort = flagAt(order, "bestEffort")};
  if (const auto id = numberAt(order, "projectId")) {
    walk.desired.project = {*id, numberAt(order, "replacesProjectId").value_or(0)};
  }
  walk.scan.mount = scannedMountOf(order.Get("scan"));
  const bool isInverted = order.Get("only").IsArray();
  if (isInverted) walk.excludes.invert();
  if (const Napi::Value paths = order.Get(isInverted ? "only" : "exclude"); paths.IsArray()) {
    for (const std::string& path : listOf(paths)) walk.excludes.add(path);
  }
  walk.pacing.threads = numberAt(order, "threads").value_or(0);
  walk.pacing.callsPerSecond = numberAt(order, "maxCallsPerSecond").value_or(0);
  if (textAt(order, "ioPriority") == "low") walk.pacing.priority = sys::IoPriority::kLow;
  if (textAt(order, "ioPriority") == "idle") walk.pacing.priority = sys::IoPriority::kIdle;
}

Napi::Object failureToJs(Napi::Env env, const walk::Failure& failure) {
  auto out = Napi::Object::New(env);
  out["path"] = toBuffer(env, failure.path);
  out["op"] = failure.op;
  out["code"] = errnoName(failure.code);
  return out;
}

Napi::Object ownershipToJs(Napi::Env env, const ops::Ownership& ownership) {
  auto out = Napi::Object::New(env);
  out["uid"] = ownership.uid;
  out["gid"] = ownership.gid;
  out["mode"] = ownership.mode;
  return out;
}

Napi::Object differenceToJs(Napi::Env env, const ops::Difference& difference) {
  auto out = Napi::Object::New(env);
  out["path"] = toBuffer(env, difference.path);
  out["have"] = ownershipToJs(env, difference.have);
  out["want"] = ownershipToJs(env, difference.want);
  if (difference.wrongLabel) out["wrongLabel"] = toBuffer(env, *difference.wrongLabel);
  return out;
}

Napi::Object countersToJs(Napi::Env env, const Walk& walk) {
  const walk::Counters& counters = walk.counters;
  auto out = Napi::Object::New(env);
  // Progress does not fall back where a walk follows a scan.
  out["scanned"] = toNumber(env, std::max(counters.scanned.total(), walk.scan.names.load()));
  out["changed"] = toNumber(env, counters.changed.total());
  out["failed"] = toNumber(env, counters.failures.count());
  out["mismatched"] = toNumber(env, walk.problems.mismatched);
  out["threads"] = counters.threads.load();
  return out;
}

Napi::Object reportToJs(Napi::Env env, const std::shared_ptr<Walk>& walk) {
  Napi::Object out = countersToJs(env, *walk);
  out["scanned"] = toNumber(env, walk->counters.scanned.total());
  out["wasScanned"] = walk->scan.wasScanned;
  if (walk->scan.whyNot != nullptr) out["whyNotScanned"] = walk->scan.whyNot;
  out["leftAlone"] = toNumber(env, walk->problems.leftAlone);
  out["vanished"] = toNumber(env, walk->counters.vanished);
  out["failures"] = toArray(env, walk->counters.failures.items(), failureToJs);
  out["mounts"] = toArray(env, walk->counters.mounts.items(), toBuffer);
  if (const auto& fatal = walk->counters.fatal) out["fatal"] = failureToJs(env, *fatal);
  out["droppedSetId"] = toArray(env, walk->problems.droppedSetId.items(), toBuffer);
  out["untaggable"] = toNumber(env, walk->problems.untaggable);
  out["foreign"] = toNumber(env, walk->problems.foreign);
  out["labelsUnsupported"] = walk->problems.labelsUnsupported.load();
  out["differing"] = toNumber(env, walk->differences.count());
  auto differingBy = Napi::Object::New(env);
  differingBy["owner"] = toNumber(env, walk->differences.inOwner);
  differingBy["group"] = toNumber(env, walk->differences.inGroup);
  differingBy["mode"] = toNumber(env, walk->differences.inMode);
  differingBy["label"] = toNumber(env, walk->differences.inLabel);
  out["differingBy"] = differingBy;
  out["differences"] = toArray(env, walk->differences.items(), differenceToJs);
  out["bytes"] = toNumber(env, walk->usage.bytes);
  out["inodes"] = toNumber(env, walk->usage.inodes);
  return out;
}

// Takes (root, order, onFirstWrite).
Napi::Value startWalk(Task task, const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  auto root = rootOf(info[0]);
  auto walk = std::make_shared<Walk>();
  configure(*walk, info[1].As<Napi::Object>());
  walk->firstWrite = Mailbox::open(env, info[2].As<Napi::Function>());
  // Closes the mailbox however the work ends, even if it never starts.
  std::shared_ptr<void> closer(nullptr, [walk](void*) { walk->firstWrite->close(); });

  auto out = Napi::Object::New(env);
  auto work = [task, walk, root = std::move(root), closer = std::move(closer)] {
    walk::Tree tree(root->fd(), walk->excludes, walk->pacing, walk->stop, walk->counters);
    task(*walk, tree);
    return walk;
  };
  out["report"] = inBackground(env, std::move(work), reportToJs);
  out["counters"] = Napi::Function::New(
      env, [walk](const Napi::CallbackInfo& call) { return countersToJs(call.Env(), *walk); });
  out["allowWrites"] = Napi::Function::New(env, [walk](const Napi::CallbackInfo&) { walk->gate.open(); });
  out["becomeSweep"] = Napi::Function::New(env, [walk](const Napi::CallbackInfo& call) {
    walk->pods.sinceNs = nanosecondsOf(call[0]);
    walk->pods.areRunning = true;
    walk->pacing.yields = true;
  });
  out["stop"] = Napi::Function::New(env, [walk](const Napi::CallbackInfo&) { walk->stop.request(); });
  return out;
}

}  // namespace

void exportWalk(Napi::Env env, Napi::Object exports) {
  const auto starterOf = [&](Task task) {
    return Napi::Function::New(env, [task](const Napi::CallbackInfo& info) { return startWalk(task, info); });
  };
  auto walks = Napi::Object::New(env);
  walks["prepare-below"] = starterOf(prepareBelow);
  walks["prepare-root"] = starterOf(prepareRoot);
  walks["probe-group"] = starterOf(probeGroup);
  walks["check"] = starterOf(check<false>);
  walks["check-root"] = starterOf(check<true>);
  walks["usage"] = starterOf(measure);
  exports["walks"] = walks;
  exports["probeScan"] = starterOf(probeScan);
}
