// Stands in for src/platform/native/addon.ts. Each call of the addon takes a turn, as its thread would.
import { current } from "../edges/current.ts";
import { systemError } from "../edges/disk.ts";
import { type Handle, type Mount, parentOf, sharedDisk } from "../edges/kernel.ts";
import { MemoryWalk } from "../edges/walk.ts";

const later =
  (work) =>
  (...args) =>
    current.clock.call(() => work(...args));

const pathFrom = (prefix, names): string =>
  `/${[prefix, ...names].join("/").split("/").filter(Boolean).join("/")}`;
const isVolume = ({ disk }: Handle): boolean => disk === current.kernel.volume;
const hasXattrs = (): boolean => current.kernel.setting.storage !== "no xattrs";
const mountPointOf = (path: string): string =>
  path === "/" || path === sharedDisk || current.kernel.mounts.has(path)
    ? path
    : mountPointOf(parentOf(path));

function statfsOf({ disk }: Handle) {
  const used = disk.entries.length;
  return {
    blockSize: 4096,
    blocks: 1e6,
    freeBlocks: 1e6 - used,
    availableBlocks: 1e6 - used,
    inodes: 1e6,
    freeInodes: 1e6 - used,
  };
}

function factsOf(handle: Handle) {
  const { kernel } = current;
  const { path, disk, mount } = handle;
  const { uid, gid, mode, label } = kernel.seen(mount, disk.root);
  const hasOtherWriter = [...kernel.handles].some(
    (other) => other !== handle && other.isLocked && other.disk === disk,
  );
  return {
    dev: mount.shows ? 2064n : 2049n,
    ino: isVolume(handle) ? 128n : 64n,
    bornNs: 1n,
    mountId: mount.id,
    mode,
    uid,
    gid,
    isDirectory: true,
    isMountRoot: kernel.mounts.has(path),
    readOnly: mount.isReadOnly ?? false,
    statfs: statfsOf(handle),
    filesystemId: hasXattrs() ? "uuid" : "",
    realPath: Buffer.from(path),
    mountinfo: kernel.lineOf(mount, path),
    spellings: isVolume(handle) ? kernel.spellings() : [path],
    hasWiderMount: kernel.isOnSharedDisk,
    hasMountsBelow: false,
    label,
    labelError: hasXattrs() ? undefined : "EOPNOTSUPP",
    mark: disk.xattrs.get("pending"),
    markError: hasXattrs() ? undefined : "EOPNOTSUPP",
    lastMapping: disk.xattrs.get("mapping"),
    hasNamedAcl: false,
    ancestors: [],
    marksAbove: [],
    otherWriters: hasOtherWriter ? [path] : [],
  };
}

function countersOf({ disk }: Handle, id: number) {
  const inodes = disk.entries.filter(({ projectId }) => projectId === id).length;
  return { bytes: inodes * 4096, inodes, limitBytes: disk.limits.get(id) ?? 0, limitInodes: 0 };
}

function quotaOf({ mount }: Handle) {
  const isOn = mount.shows !== undefined && current.kernel.isOnSharedDisk;
  return { counting: isOn, enforcing: isOn, errno: 0 };
}

function projectFactsOf(handle: Handle) {
  const { path, disk, mount } = handle;
  const { projectId } = disk.root;
  return {
    device: mount.shows ? 2064 : 2049,
    filesystem: mount.shows ? "volume" : "node",
    inode: !hasXattrs() ? "" : isVolume(handle) ? "128.1" : "64.1",
    projectId,
    inherits: projectId !== 0,
    mark: disk.xattrs.get("project"),
    ownerMark: disk.xattrs.get("owner"),
    quota: quotaOf(handle),
    statfs: statfsOf(handle),
    realPath: path,
    parentProjectId: projectId && !current.kernel.mounts.has(path) ? 0 : undefined,
    counters: projectId ? countersOf(handle, projectId) : undefined,
  };
}

function opened(prefix, names, describe) {
  const handle = current.kernel.open(pathFrom(prefix, names));
  return { handle, facts: describe(handle) };
}

function beforeWrite(handle: Handle): void {
  if (!current.kernel.handles.has(handle)) throw systemError("EBADF");
  if (handle.mount.isReadOnly) throw systemError("EROFS");
  current.kernel.watcher.writes();
}

const setsXattr = (name: string) =>
  later((handle: Handle, text: string | undefined) => {
    if (!hasXattrs()) throw systemError("EOPNOTSUPP");
    beforeWrite(handle);
    if (text === undefined) handle.disk.xattrs.delete(name);
    else handle.disk.xattrs.set(name, text);
  });

function changeRoot(handle: Handle, fields): number {
  beforeWrite(handle);
  handle.disk.change(handle.disk.root, fields);
  return current.clock.now;
}

function startWalk(handle: Handle, order, onFirstWrite: () => void) {
  const { clock, kernel } = current;
  const walk = new MemoryWalk(handle.disk, handle.mount, order);
  const moves = walk.moves(clock.random);
  let [isStopped, isAtGate] = [false, false];
  let finish: (report: object) => void;
  const goOn = (milliseconds: number) => clock.after(milliseconds, "daemon's call", advance);
  const leaveGate = (): void => {
    if (isAtGate) goOn(1);
    isAtGate = false;
  };
  function advance() {
    for (let move = isStopped ? undefined : moves.next().value; move; move = moves.next().value) {
      if (move === "reads") return goOn(kernel.setting.msForEachEntry);
      if (move === "asks to write") {
        if (!handle.isLocked) current.fail("the tree is written without its lock");
        isAtGate = true;
        return onFirstWrite();
      }
      if (move === "has failed to list") kernel.watcher.failsToList();
      else {
        kernel.counts.write++;
        kernel.watcher.writes();
        kernel.watcher.changes(move.wrote, move.before, walk);
      }
    }
    kernel.walks.delete(walk);
    finish(walk.report);
  }
  current.onWalk?.(walk, handle.mount.mapping);
  kernel.walks.add(walk);
  goOn(1);
  return {
    report: new Promise((resolve) => {
      finish = resolve;
    }),
    counters: () => walk.report,
    allowWrites: leaveGate,
    becomeSweep: (since: number) => void Object.assign(walk.order.pods ?? {}, { since, areRunning: true }),
    stop() {
      isStopped = true;
      kernel.watcher.stopsWalk();
      leaveGate();
    },
  };
}

const spareOf = (path: string): string =>
  `${parentOf(path)}/.volready-${path.slice(parentOf(path).length + 1)}`;

function removeSpare(path: string): void {
  current.kernel.mounts.delete(spareOf(path));
  current.kernel.directories.delete(spareOf(path));
}

/** The steps of `MountPoint::put` in native/sys/mounts/mount_point.cc. */
async function put(path: string, like: Omit<Mount, "id">, before: () => void): Promise<Mount> {
  const { clock, kernel } = current;
  const spare = spareOf(path);
  await clock.call(() => {
    before();
    if (!kernel.directories.has(parentOf(path))) throw systemError("ENOENT", "mkdir");
    if (like.mapping) kernel.watcher.maps(like.mapping);
    kernel.directories.add(spare);
    kernel.attach(spare, like);
    kernel.counts.remount++;
  });
  const rename = (): Mount => {
    const mount = kernel.mounts.get(spare);
    if (!mount) throw systemError("ENOENT", "rename");
    removeSpare(path);
    kernel.watcher.replacesMount(path);
    kernel.files.delete(path);
    kernel.directories.add(path);
    kernel.mounts.set(path, mount);
    return mount;
  };
  return clock.call(rename, kernel.setting.msForMount);
}

/** The steps of `replaceWithMappedMount` in native/ops/root/idmap.cc. */
async function mapMount(handle: Handle, mapping): Promise<void> {
  const { kernel } = current;
  const { path, mount } = handle;
  const mapped = await put(path, { ...mount, mapping }, () => {
    if (kernel.mounts.get(path) !== mount) throw systemError("EINVAL", "stat of the mount");
    if (mount.mapping || kernel.refusesMappings) throw systemError("EPERM", "mount_setattr");
  });
  Object.assign(handle, { mount: mapped, isLocked: false });
}

/** The steps of native/ops/root/remount.cc. */
async function mountAnew({ path: bytes, oldContext, newContext }): Promise<void> {
  const { clock, kernel } = current;
  const path = `${bytes}`;
  const old = await clock.call(() => {
    const mount = kernel.mounts.get(path);
    if (!mount) throw systemError("ESTALE", "stat of the new mount");
    if (oldContext === newContext) return mount;
    kernel.watcher.replacesMount(path);
    kernel.mounts.delete(path);
    kernel.directories.delete(path);
    kernel.files.set(path, { text: "", ino: kernel.newId() });
    kernel.counts.remount++;
    return mount;
  });
  const setContext = (): void => {
    if (oldContext === newContext) return;
    if (kernel.isSuperblockInUse) throw systemError("EBUSY", "fsmount");
    if (!oldContext) kernel.volume.change(kernel.volume.root, { label: undefined });
    kernel.context = newContext;
  };
  await put(path, { ...old, mapping: undefined }, setContext).catch(async (error) => {
    if (oldContext !== newContext) await put(path, old, () => {});
    throw error;
  });
}

const tasks = ["prepare-below", "prepare-root", "probe-group", "check", "check-root", "usage"];

const addon = {
  canonicalLabel: (text) => `${text}`,
  openRoot: later((prefix, names) => opened(prefix, names, factsOf)),
  inspectRoot: later(factsOf),
  lockRoot: later((handle: Handle) => factsOf(Object.assign(handle, { isLocked: true }))),
  unlockRoot: later((handle: Handle) => void Object.assign(handle, { isLocked: false })),
  closeRoot: later((handle: Handle) => void current.kernel.handles.delete(handle)),
  setMark: setsXattr("pending"),
  clearMark: setsXattr("pending"),
  setLastMapping: setsXattr("mapping"),
  dropSetgid: later((handle: Handle) => void changeRoot(handle, { mode: handle.disk.root.mode & ~0o2000 })),
  addModeBits: later((handle: Handle, bits) => changeRoot(handle, { mode: handle.disk.root.mode | bits })),
  syncFilesystem: later(() => {}),
  walks: Object.fromEntries(tasks.map((task) => [task, startWalk])),
  sampleOwners: later(({ disk, mount }: Handle) =>
    disk.entries.slice(1).map((entry) => current.kernel.seen(mount, entry).uid),
  ),

  mapMount,
  mountAnew,
  removeSpareMount: later(removeSpare),
  probeMapping: later(() => {}),
  mountPointOf,
  allSpellings: later(() => current.kernel.spellings().map((path) => Buffer.from(path))),
  resolveLinks: later((paths: string[]) => paths.map((path) => Buffer.from(path))),

  quotaState: later(quotaOf),
  projectFacts: later(projectFactsOf),
  openDirectory: later((prefix, names) => opened(prefix, names, projectFactsOf)),
  projectFactsAt: later((prefix, names) => {
    const { handle, facts } = opened(prefix, names, projectFactsOf);
    current.kernel.handles.delete(handle);
    return facts;
  }),
  stampsOf: later((paths: string[]) =>
    paths.map((path) => `${current.kernel.volumeAt(path)?.id} ${current.kernel.volume.root.changedAt}`),
  ),
  readCounters: later((handle: Handle, ids: number[]) => ids.map((id) => countersOf(handle, id))),
  setLimits: later((_, id: number, bytes: number) => void current.kernel.volume.limits.set(id, bytes)),
  setProjectMark: setsXattr("project"),
  setOwnerMark: setsXattr("owner"),
  clearRootProject: later((handle: Handle) => void changeRoot(handle, { projectId: 0 })),
  openLimitWarnings: () => 3,
  drainLimitWarnings: () => [],

  peerCredentials: () => ({ pid: current.driver.pid, uid: 0 }),
  tryLockFile: () => true,
  unlockFile() {},
  kernelFeatures: () => ({ openat2: true, fchmodat2: true, quotactlFd: true, statxMountId: true }),
};

// The product might swallow the error of a call that is missing here.
Object.setPrototypeOf(
  addon,
  new Proxy({}, { get: (_, name) => current.fail(`the simulation's addon lacks ${String(name)}`) }),
);

export const loadAddon = () => addon;
