import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import type { Rig } from "../csi/rig.ts";
import { mountFuse } from "../support/fuse.ts";
import { run, shell, until } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";

export const modeOf = (...path: string[]) => (statSync(join(...path)).mode & 0o7777).toString(8);

/** Gives a tree what kubelet would, for one group. */
export const prepareAsKubelet = (root: string, group: number) =>
  shell(root, `chgrp -R ${group} .; chmod -R ug+rw .; find . -type d -exec chmod ug+x,g+s {} +`);

export const mountsAt = (target: string) =>
  readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .filter((line) => line.split(" ")[4] === target);

export const isMapped = (target: string) => mountsAt(target).some((line) => line.includes("idmapped"));

export const asPod = (uid: number, group: number, directory: string, script: string) =>
  run(
    "setpriv",
    `--reuid=${uid}`,
    `--regid=${uid}`,
    `--groups=${group}`,
    "sh",
    "-ec",
    `cd "$0"; ${script}`,
    directory,
  );

export const jobsAt = async (rig: Pick<Rig, "jobs">, target: string) =>
  (await rig.jobs()).filter(({ path }) => path === target);

/** The last job at a target, once none is left running there. */
export const endedJobAt = (rig: Pick<Rig, "jobs">, target: string) =>
  until("the job has ended", async () => {
    const jobs = await jobsAt(rig, target);
    return jobs.every(({ step }) => step === "finished") && jobs.at(-1);
  });

/** Leaves no room on the small filesystem of `directory`. */
export const fillUp = (directory: string) => shell(directory, "cat /dev/zero >> filler 2> /dev/null || :");

/** Prepared for group 2000 and then changed by `script`. Its walk stands still before `far` until `clear`. */
export async function stalledTree(scratch: Scratch, script = ":") {
  const mount = await mountFuse(scratch, { cacheSeconds: 0 });
  shell(mount.backing, "mkdir far; touch near far/old far/new");
  prepareAsKubelet(mount.backing, 2000);
  shell(mount.backing, script);
  await mount.inject({ ops: ["readdir"], error: "hang", path: "far" });
  scratch.defer(() => mount.clear());
  return mount;
}
