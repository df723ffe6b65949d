// Runs in the guest, and drives tracking as a CSI proxy does. Prints what it saw, as JSON.
import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, readFileSync, renameSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { pino } from "pino";
import { createServices } from "../../../src/core/services/services.ts";
import { startTracking } from "../../../src/core/tracking/service.ts";
import { VolumeWorker } from "../../../src/core/workers/worker.ts";
import { configSchema } from "../../../src/platform/config/schema.ts";
import { quotaAddon } from "../../../src/platform/native/quota.ts";

const [csi, api] = ["csi", "api"].map((door) => ({ caller: { door } }));
const sh = (script) => execFileSync("bash", ["-ec", script], { encoding: "utf8" }).trim();
const idsIn = (path) => sh(`find ${path} -exec lsattr -dp {} + | awk '{print $1}' | sort -un`);

/** Stands in for the API server. */
const capacities = new Map<string, string>();
const cluster = {
  claim: async (name) => ({ name }),
  persistentVolume: async (name) => ({ capacity: { storage: capacities.get(name) } }),
};
const pod = { uid: "uid", namespace: "shop", name: "db", claim: "data" };

async function until(condition) {
  while (!(await condition())) await sleep(100);
}

async function start(name, firstProjectId, more = {}) {
  const home = `/tmp/publishes/${name}`;
  mkdirSync(home, { recursive: true });
  const quota = {
    projectsFile: `${home}/projects`,
    projidFile: `${home}/projid`,
    firstProjectId,
    ...more.quota,
  };
  const services = createServices(
    configSchema.parse({ stateDir: home, allowedPaths: ["/mnt"], ...more, quota }),
    pino({ level: "silent" }),
  );
  const events = [];
  const post = (_pod, _type, reason, message) => events.push({ reason, message });
  services.cluster = { ...cluster, podEvents: { post } };
  const volumes = await startTracking(services);
  const context = { services, volumes, ...csi, bestEffort: true };
  const workerAt = (target) => new VolumeWorker(context, services.records.of("test", target));
  /** Mounts the volume, and puts its pod on record. */
  const hold = (source, target, plan) => {
    sh(`mkdir -p ${target}; mount --bind ${source} ${target}`);
    const worker = workerAt(target);
    const held = worker.arrive(target, target);
    worker.replan(held, plan, "");
    void worker.hold(held);
    return { worker, held };
  };
  const publish = (source, target, requester = {}) => {
    hold(source, target, { request: { path: target }, pod: requester.pod });
    return volumes.track({ path: target }, { ...csi, ...requester });
  };
  const unpublish = async (target) => {
    const worker = workerAt(target);
    await worker.remove(worker.arrive(target, target));
    sh(`umount ${target}`);
  };
  return { ...services, ...quota, events, volumes, hold, publish, unpublish };
}

async function publishAgain() {
  const { volumes, jobs, publish, unpublish, projectsFile } = await start("again", 70_000);
  const [source, other, target] = ["/mnt/xfs/pv", "/mnt/ext4/pv", "/mnt/target"];
  sh(`mkdir ${source} ${other}; touch ${source}/file`);
  const first = await publish(source, target);
  await unpublish(target);
  const between = { volumes: await volumes.list(), projects: readFileSync(projectsFile, "utf8") };

  let before = jobs.all().length;
  const again = { ...(await publish(source, target)), walks: jobs.all().length - before };
  const listed = readFileSync(projectsFile, "utf8");
  await unpublish(target);

  const usurper = await volumes.track({ path: other }, api);
  before = jobs.all().length;
  const besideUsurper = { ...(await publish(source, target)), walks: jobs.all().length - before };
  const limited = await volumes.track({ path: target, limitInodes: 9 }, api);
  const idsWhenLimited = idsIn(source);
  for (const path of [target, other]) await volumes.untrack(path, api);
  await unpublish(target);
  const left = { ids: idsIn(source), marks: sh(`getfattr -m trusted ${source}`) };
  await volumes.stop();
  return { first, between, again, listed, usurper, besideUsurper, limited, idsWhenLimited, left };
}

async function unpublishWhileTagging() {
  const { volumes, jobs, publish, unpublish } = await start("early", 71_000, { maxCallsPerSecond: 5 });
  sh("mkdir /mnt/xfs/slow; touch /mnt/xfs/slow/{1..500}");
  const outcomes = [];
  for (const waitsForWalk of [false, true]) {
    const tracked = publish("/mnt/xfs/slow", "/mnt/target").catch((error) => error);
    while (waitsForWalk && !jobs.unfinished().some(({ step }) => step === "walking")) await sleep(20);
    await unpublish("/mnt/target");
    outcomes.push({
      code: (await tracked).code,
      volumes: await volumes.list(),
      jobs: jobs.unfinished().length,
    });
  }
  await volumes.stop();
  return outcomes;
}

/** A real disk cannot be made to hang in quotactl alone, so the addon's call is held instead. */
async function hangWhileChoosingAnId() {
  const { volumes, projectsFile } = await start("hung", 72_000);
  sh("mkdir /mnt/xfs/hangs /mnt/ext4/healthy");
  const addon = quotaAddon();
  const { readCounters } = addon;
  let hung: Promise<unknown> | undefined;
  const resume = await new Promise((held) => {
    addon.readCounters = (...args) => {
      addon.readCounters = readCounters;
      return new Promise(held).then(() => readCounters(...args));
    };
    hung = volumes.track({ path: "/mnt/xfs/hangs" }, api);
  });
  const kubeletCanLock = spawnSync("flock", ["-n", projectsFile, "true"]).status === 0;
  const healthy = kubeletCanLock && (await volumes.track({ path: "/mnt/ext4/healthy" }, api));
  resume();
  const late = await hung;
  await volumes.stop();
  return { kubeletCanLock, healthy, late };
}

async function startFast(type, firstProjectId) {
  const { volumes, jobs, walks, hold, unpublish } = await start(`fast-${type}`, firstProjectId);
  const target = "/mnt/target";
  const prepared = (name, files) => {
    sh(`umask 2; install -d -g 2000 -m 2775 /mnt/${type}/${name}; cd /mnt/${type}/${name}
        mkdir data; head -c 64K /dev/zero > data/file; touch {1..${files}}`);
    return `/mnt/${type}/${name}`;
  };
  const publish = async (source, group, fastStart) => {
    const start = { idmap: "off", isOnlyTarget: true, ...fastStart };
    const request = { path: target, group, policy: "always", track: true };
    const { worker, held } = hold(source, target, { request, pod, start });
    const { id } = (await worker.prepare(held).ended).result;
    const atStart = await volumes.find(target);
    await jobs.find(id).finished;
    return { atStart, job: jobs.find(id).record() };
  };
  const du = () => ({
    bytes: Number.parseInt(sh(`sync; du -sB1 ${target}`), 10),
    inodes: Number.parseInt(sh(`du -s --inodes ${target}`), 10),
  });
  const asPod = (script) =>
    spawnSync("setpriv", ["--reuid=1001", "--regid=1001", "--groups=3000", "sh", "-ec", script]).status;

  const small = prepared("small", 3);
  const mapped = await publish(small, 3000, { idmap: "group" });
  const wrote = asPod(`cd ${target}; umask 2; head -c 128K /dev/zero > data/new; mv data/file moved`);
  const usage = { du: du(), volume: await volumes.find(target) };
  await volumes.track({ path: target, limitBytes: "1Mi" }, api);
  const pastLimit = asPod(`fallocate -l 2M ${target}/data/new`);
  const check = await walks.submit({ ...api, kind: "check", request: { path: target, group: 3000 } });
  const { differences } = await check.finished;
  await volumes.untrack(target, api);
  const untracked = idsIn(small);
  await volumes.track({ path: target }, api);
  const through = { untracked, tracked: idsIn(small), mount: sh(`findmnt -no OPTIONS ${target}`) };
  await volumes.untrack(target, api);
  await unpublish(target);

  const large = prepared("large", 1100);
  const before = jobs.all().length;
  const swept = await publish(large, 2000, { backgroundAfterSeconds: 0 });
  const left = {
    jobs: jobs.all().length - before,
    ids: sh(`lsattr -p ${large} | awk '{print $1}' | sort -u`),
  };
  const later = await volumes.track({ path: target }, api);
  await unpublish(target);
  await volumes.stop();
  return { mapped, wrote, usage, pastLimit, differences, through, swept, left, later };
}

const untaggables = {
  "a symlink": "ln -s nowhere entry",
  "an overlay's whiteout": "mknod entry c 0 0",
  "a file that is linked from outside": "touch entry; ln entry $(mktemp -u ../outside.XXXX)",
  "an immutable file": "touch entry fixed; chattr +i fixed",
};

async function publishUntaggable(type, firstProjectId) {
  const { volumes, jobs, publish, unpublish, projectsFile } = await start(
    `untaggable-${type}`,
    firstProjectId,
  );
  const target = "/mnt/target";
  const treeWith = (script) => sh(`cd $(mktemp -d /mnt/${type}/tree.XXXX); mkdir directory; ${script}; pwd`);
  const idsOf = (tree) => sh(`find ${tree} -type d,f -exec lsattr -dp {} + | awk '{print $1}' | sort -un`);
  const kinds = {};
  for (const [kind, script] of Object.entries(untaggables)) {
    const tree = treeWith(script);
    const { state, method } = await publish(tree, target);
    let rename = "done";
    try {
      renameSync(`${target}/entry`, `${target}/directory/entry`);
    } catch (error) {
      rename = error.code;
    }
    kinds[kind] = { state, method, rename, ids: idsOf(tree), projects: sh(`cat ${projectsFile} || :`) };
    await unpublish(target);
  }

  const large = treeWith("touch {1..1100}; ln -s nowhere entry");
  const walks = [];
  for (const _ of [1, 2]) {
    const before = jobs.all().length;
    await publish(large, target);
    walks.push(jobs.all().length - before);
    await unpublish(target);
  }

  const inUse = treeWith(":");
  await publish(inUse, target, { isRunning: true });
  await publish(inUse, `${target}2`);
  const behindPod = idsOf(inUse);
  for (const each of [target, `${target}2`]) await unpublish(each);
  const alone = (await publish(inUse, target)).method;
  await volumes.untrack(target, api);
  await unpublish(target);
  await volumes.stop();
  return { kinds, walks, behindPod, alone };
}

async function holdToSize(type, firstProjectId) {
  const quota = { scanIntervalSeconds: 0.2 };
  const { volumes, events, publish, unpublish, projectsFile } = await start(`size-${type}`, firstProjectId, {
    quota,
  });
  const [source, target] = [`/mnt/${type}/sized`, "/mnt/target"];
  const sized = { pod, size: { persistentVolume: "pv" } };
  const canWrite = (size) =>
    spawnSync("setpriv", [
      "--reuid=1001",
      "sh",
      "-c",
      `rm -f ${target}/new; fallocate -l ${size} ${target}/new`,
    ]).status === 0;
  const limitOnDisk = () =>
    sh(`repquota -Pnv /mnt/${type} | awk '$1 == "#${firstProjectId}" && $5 > 0 {print $5}'`);
  sh(`mkdir -m 777 ${source}; head -c 2M /dev/zero > ${source}/old; sync`);

  capacities.set("pv", "1Mi");
  const over = {
    ...(await publish(source, target, sized)),
    events: events.splice(0),
    writes: canWrite("64K"),
  };
  capacities.set("pv", "8Mi");
  await until(async () => (await volumes.find(target)).limitBytes === 8 << 20);
  const expanded = {
    df: sh(`df -k --output=size ${target} | tail -1`),
    writes: [canWrite("9M"), canWrite("1M")],
  };
  await unpublish(target);
  const limits = { unpublished: limitOnDisk() };
  await publish(source, target, { pod });
  limits.turnedOff = limitOnDisk();
  await publish(source, `${target}2`, sized);
  limits.turnedOn = limitOnDisk();
  for (const each of [target, `${target}2`]) await unpublish(each);
  sh(`rm -r ${source}`);
  await until(async () => (await volumes.list()).length === 0);
  limits.deleted = limitOnDisk() + readFileSync(projectsFile, "utf8");

  sh(`mkdir ${source}; chattr +P -p ${firstProjectId + 500} ${source}`);
  const theirs = { ...(await publish(source, target, sized)), events: events.splice(0), ids: idsIn(source) };
  await unpublish(target);

  sh(`mkdir -m 777 ${source}-twice`);
  await publish(`${source}-twice`, target, { pod, size: { persistentVolume: "large", bytes: 64 << 20 } });
  const small = { pod, size: { persistentVolume: "small", bytes: 1 << 20 } };
  const twice = {
    ...(await publish(`${source}-twice`, `${target}2`, small)),
    events: events.splice(0),
    writes: canWrite("8M"),
  };
  for (const each of [target, `${target}2`]) await unpublish(each);
  await volumes.stop();
  return { over, expanded, limits, theirs, twice };
}

/** The daemon sees the disk only through the mounts of its volumes, as it does in the chart's pod. */
async function deleteOutOfSight() {
  const { volumes, publish, unpublish } = await start("hidden", 79_000, {
    quota: { scanIntervalSeconds: 0.2 },
  });
  sh(
    "mkdir /mnt/hidden; mkfs.xfs -qf /dev/vdc; mount -o prjquota /dev/vdc /mnt/hidden; mkdir /mnt/hidden/{a,b}",
  );
  await publish("/mnt/hidden/a", "/mnt/target", { pod, size: { bytes: 1 << 20 } });
  sh("mount --bind /mnt/hidden/b /mnt/target2");
  await unpublish("/mnt/target");
  sh("umount /mnt/hidden");
  const inDriver = (script) => sh(`unshare -m sh -ec 'mount -o prjquota /dev/vdc /mnt/hidden; ${script}'`);
  const limits = () => inDriver('xfs_quota -x -c "report -pbnN" /mnt/hidden').includes("1024");
  const before = limits();
  inDriver("rmdir /mnt/hidden/a");
  await until(async () => (await volumes.list()).length === 0);
  const after = limits();
  await volumes.stop();
  sh("umount /mnt/target2");
  return { before, after };
}

async function main() {
  const again = await publishAgain();
  const early = await unpublishWhileTagging();
  const fast = { xfs: await startFast("xfs", 73_000), ext4: await startFast("ext4", 74_000) };
  const untaggable = {
    xfs: await publishUntaggable("xfs", 75_000),
    ext4: await publishUntaggable("ext4", 76_000),
  };
  const size = { xfs: await holdToSize("xfs", 77_000), ext4: await holdToSize("ext4", 78_000) };
  const hidden = await deleteOutOfSight();
  console.log(
    JSON.stringify({ again, early, fast, untaggable, size, hidden, hung: await hangWhileChoosingAnId() }),
  );
  process.exit();
}
setInterval(() => {}, 1000);
void main();
