// Runs in the guest. Starting a daemon for each step of track and untrack would take minutes there, so one process
// holds many independent copies of the volumes module, each with its own record, files and IDs.
//
//   crashes.cjs crash     stops copy N for good just before its Nth step, and then SIGKILLs the process
//   crashes.cjs recover   starts each copy again, lets it settle, and prints what it tracks
import { AsyncLocalStorage } from "node:async_hooks";
import fs, { mkdirSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { pino } from "pino";
import { Walks } from "../../../src/core/jobs/walks.ts";
import { createServices } from "../../../src/core/services/services.ts";
import { startTracking } from "../../../src/core/tracking/service.ts";
import { readQuotaUsage } from "../../../src/core/usage/quota.ts";
import { configSchema } from "../../../src/platform/config/schema.ts";
import { quotaAddon } from "../../../src/platform/native/quota.ts";
import { Opener } from "../../../src/platform/tree/opener.ts";

const requester = { caller: { door: "api" } };
const limits = { limitBytes: 1 << 20, limitInodes: 100 };
const countdowns = new AsyncLocalStorage();
// Stopped copies stay reachable: newer versions of Node throw when they collect an open file.
const stoppedCopies = [];

const copyOf = (type, operation, step) => ({
  type,
  operation,
  step,
  home: `/tmp/crashes/${type}-${operation}-${step}`,
  path: `/mnt/${type}/crashes/${operation}-${step}`,
  firstProjectId: (operation === "track" ? 50_000 : 60_000) + step * 10,
});

async function start({ home, firstProjectId }) {
  const quota = {
    projectsFile: `${home}/projects`,
    projidFile: `${home}/projid`,
    firstProjectId,
    scanIntervalSeconds: 3600,
  };
  const config = configSchema.parse({ stateDir: home, quota });
  return startTracking(createServices(config, pino({ level: "silent" })));
}

/** Makes each of these methods a step. */
function countSteps(object, ...names) {
  for (const name of names) {
    const original = object[name];
    object[name] = function (...args) {
      const countdown = countdowns.getStore();
      if (!countdown || countdown.left-- > 0) return original.apply(this, args);
      countdown.stopped(name);
      return new Promise((resume) => stoppedCopies.push(resume));
    };
  }
}

async function crashCopy(copy) {
  mkdirSync(copy.home, { recursive: true });
  mkdirSync(`${copy.path}/sub`, { recursive: true });
  writeFileSync(`${copy.path}/sub/file`, "data");
  writeFileSync(`${copy.home}/projects`, "1:/theirs\n");
  writeFileSync(`${copy.home}/projid`, "theirs:1\n");
  const volumes = await start(copy);
  const track = () => volumes.track({ path: copy.path, ...limits }, requester);
  if (copy.operation === "untrack") await track();
  const operation = copy.operation === "track" ? track : () => volumes.untrack(copy.path, requester);
  return new Promise((stopped, reject) =>
    countdowns.run({ left: copy.step, stopped }, () => operation().then(() => stopped("the end"), reject)),
  );
}

async function crash() {
  const handle = await fs.promises.open("/dev/null");
  countSteps(Object.getPrototypeOf(handle), "appendFile");
  countSteps(fs.promises, "rename");
  countSteps(quotaAddon(), "setProjectMark", "setLimits", "clearRootProject");
  countSteps(Walks.prototype, "submit");
  await handle.close();

  const copies = [];
  for (const type of ["xfs", "ext4"]) {
    for (const operation of ["track", "untrack"]) {
      for (let step = 0, before = ""; before !== "the end"; step++) {
        const copy = copyOf(type, operation, step);
        before = await crashCopy(copy);
        copies.push({ ...copy, before });
      }
    }
  }
  writeFileSync("/tmp/crashes/copies.json", JSON.stringify(copies));
  process.kill(process.pid, "SIGKILL");
}

async function recover() {
  for (const copy of JSON.parse(fs.readFileSync("/tmp/crashes/copies.json", "utf8"))) {
    const withoutDaemon = await new Opener().withRoot(copy.path, {}, (root) => readQuotaUsage(root));
    const volumes = await start(copy);
    let listed = await volumes.list();
    for (
      let tries = 0;
      tries < 1200 && listed.some(({ state, bytes }) => state !== "active" || !bytes);
      tries++
    ) {
      await sleep(50);
      listed = await volumes.list();
    }
    await volumes.stop();
    const [projects, projid] = ["projects", "projid"].map((name) =>
      fs.readFileSync(`${copy.home}/${name}`, "utf8"),
    );
    const files = fs.readdirSync(copy.home);
    console.log(JSON.stringify({ ...copy, withoutDaemon, volume: listed[0], projects, projid, files }));
  }
}

// No timer of a stopped copy keeps the process alive.
const keepAlive = setInterval(() => {}, 1000);
void (process.argv[2] === "crash" ? crash() : recover()).then(() => clearInterval(keepAlive));
