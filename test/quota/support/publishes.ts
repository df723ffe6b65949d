// Runs in the guest, and calls the volumes module as the CSI proxy does. Prints what it saw, as JSON.
import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { pino } from "pino";
import { configSchema } from "../../../src/config/schema.ts";
import { quotaAddon } from "../../../src/native/quota.ts";
import { createServices } from "../../../src/services/services.ts";
import { startVolumes } from "../../../src/volumes/service.ts";

const [csi, api] = ["csi", "api"].map((door) => ({ caller: { door } }));
const sh = (script) => execFileSync("bash", ["-ec", script], { encoding: "utf8" }).trim();
const idsIn = (path) => sh(`find ${path} -exec lsattr -dp {} + | awk '{print $1}' | sort -un`);

async function start(name, firstProjectId, more = {}) {
  const home = `/tmp/publishes/${name}`;
  mkdirSync(home, { recursive: true });
  const quota = { projectsFile: `${home}/projects`, projidFile: `${home}/projid`, firstProjectId };
  const services = createServices(
    configSchema.parse({ stateDir: home, quota, ...more }),
    pino({ level: "silent" }),
  );
  const volumes = await startVolumes(services, () => cluster);
  const publish = (source, target) => {
    sh(`mkdir -p ${target}; mount --bind ${source} ${target}`);
    return volumes.track({ path: target }, csi);
  };
  const unpublish = async (target) => {
    await volumes.detach(target);
    sh(`umount ${target}`);
  };
  return { ...services, ...quota, volumes, publish, unpublish };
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
  const { volumes, jobs, walks, unpublish } = await start(`fast-${type}`, firstProjectId);
  const target = "/mnt/target";
  const prepared = (name, files) => {
    sh(`umask 2; install -d -g 2000 -m 2775 /mnt/${type}/${name}; cd /mnt/${type}/${name}
        mkdir data; head -c 64K /dev/zero > data/file; touch {1..${files}}`);
    return `/mnt/${type}/${name}`;
  };
  const publish = async (source, group, fastStart) => {
    sh(`mkdir -p ${target}; mount --bind ${source} ${target}`);
    const job = await volumes.prepareAndTrack({
      ...csi,
      kind: "prepare",
      request: { path: target, group, policy: "always", track: true },
      pod: { namespace: "shop", name: "db" },
      start: { idmap: "off", inUserNamespace: false, ...fastStart },
    });
    await job.ready;
    const atStart = await volumes.find(target);
    await job.finished;
    return { atStart, job: job.record() };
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

async function main() {
  const again = await publishAgain();
  const early = await unpublishWhileTagging();
  const fast = { xfs: await startFast("xfs", 73_000), ext4: await startFast("ext4", 74_000) };
  console.log(JSON.stringify({ again, early, fast, hung: await hangWhileChoosingAnId() }));
  process.exit();
}
setInterval(() => {}, 1000);
void main();
