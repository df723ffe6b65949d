import { quotaSupport } from "../../core/quota/support.ts";
import { allowPaths } from "../../core/services/allowed-paths.ts";
import { readStatfsUsage } from "../../core/usage/usage.ts";
import { pathForDaemon } from "../../platform/client/http.ts";
import type { Config } from "../../platform/config/schema.ts";
import type { WhyNotScanned } from "../../platform/schema/scan.ts";
import { contextOf } from "../../platform/tree/mountinfo.ts";
import { Opener } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import { probeScan } from "../../platform/tree/scan.ts";
import { refuseSystemDirectory } from "../../platform/tree/system-dirs.ts";
import { within } from "../../platform/util/async.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { detailAndRemedy, type Finding, fail, fine, note, patienceSeconds, warn } from "./finding.ts";

/** Reads only. */
export async function examineVolume(path: string, config: Config | undefined): Promise<Finding[]> {
  try {
    const findings = await within(patienceSeconds * 1000, readVolume(path, config));
    return (
      findings ?? [
        fail(
          "path",
          `${quote(path)} gave no answer in ${patienceSeconds} s`,
          "check the storage behind its mount",
        ),
      ]
    );
  } catch (error) {
    return [fail("path", ...detailAndRemedy(error))];
  }
}

function readVolume(path: string, config: Config | undefined): Promise<Finding[]> {
  // The caller bounds the whole reading.
  return new Opener({ patienceMs: Number.POSITIVE_INFINITY }).withRoot(path, {}, async (root) => [
    preparable(root),
    filesystem(root),
    await scan(root),
    labels(root),
    mark(root),
    await quota(root),
    ...(config ? [allowed(await pathForDaemon(path), config)] : []),
  ]);
}

function preparable(root: Root): Finding {
  try {
    refuseSystemDirectory(root);
  } catch (error) {
    return note("path", ...detailAndRemedy(error));
  }
  const { uid, gid, mode } = root.facts;
  return fine("path", `${quote(root.path)}: owner ${uid}, group ${gid}, mode ${(mode & 0o7777).toString(8)}`);
}

function filesystem({ mount, facts, isWholeFilesystem }: Root): Finding {
  const share = isWholeFilesystem ? "the whole of" : "a part of";
  const detail = `${share} ${escapeName(mount.fsType)}, mounted at ${quote(Buffer.from(mount.mountPoint, "latin1"))}`;
  if (!facts.readOnly) return fine("filesystem", detail);
  return warn(
    "filesystem",
    `${detail}, read-only`,
    "mount it writable before prepare; check and usage work as it is",
  );
}

/** What keeps a scan from a filesystem that could have one, and the remedy. */
const scanObstacles: Partial<Record<WhyNotScanned, [string, string]>> = {
  "mounts-below": [
    "there are mounts below it",
    "nothing, unless a restart is too slow; then mount them elsewhere",
  ],
  "no-permission": [
    "this process may not read inodes without their names",
    "give it CAP_DAC_READ_SEARCH and CAP_SYS_ADMIN",
  ],
  "no-device": [
    "this process cannot read its block device",
    "run as root with the node's /dev; in the chart, set readDevices",
  ],
  "no-library": [
    "libext2fs.so.2 is missing, or volready was built without its headers",
    "install e2fsprogs, and for a build from source its headers",
  ],
  "mapped-mount": [
    "XFS allows no scan through a mapped mount, and this process cannot make a plain one",
    "install idmap.conf, as a mapping itself needs",
  ],
  "small-blocks": [
    "its blocks are smaller than a page of memory, so a read of its device would leave file data in the cache",
    "nothing, unless a restart is too slow; then move the data to XFS, or to an ext4 with larger blocks",
  ],
  "unknown-feature": [
    "it has a feature that the scan does not know, such as ea_inode",
    "nothing, unless a restart is too slow; `dumpe2fs -h` lists the features",
  ],
  unreadable: ["its inodes cannot be read, or it has recorded errors", "check the filesystem and its disk"],
};

async function scan(root: Root): Promise<Finding> {
  const whyNot = await probeScan(root);
  if (!whyNot) return fine("scan", "a restart reads its inodes in disk order, with no walk");
  const obstacle = scanObstacles[whyNot];
  if (!obstacle)
    return fine("scan", "a restart walks: only the whole of an XFS or ext4 filesystem is scanned");
  return note("scan", `a restart walks, since ${obstacle[0]}`, obstacle[1]);
}

/** ENODATA only says that the attribute is not set. */
const isFault = (code: string | undefined): boolean => code !== undefined && code !== "ENODATA";

function labels({ facts, mount }: Root): Finding {
  const context = contextOf(mount);
  if (context)
    return note(
      "labels",
      `fixed by the mount to ${quote(context)}`,
      "mount it with the context that the pod needs",
    );
  if (isFault(facts.labelError)) {
    return note(
      "labels",
      `cannot be read here (${facts.labelError})`,
      "if pods need a label, mount it with context=",
    );
  }
  return fine(
    "labels",
    facts.label ? `the root has ${quote(facts.label.replace(/\0$/, ""))}` : "the root has none",
  );
}

function mark({ facts }: Root): Finding {
  const text = facts.mark ?? facts.sharedMark;
  if (text !== undefined) {
    return warn(
      "mark",
      `a job is unfinished here: ${quote(text)}`,
      "let it end, or run the same prepare again",
    );
  }
  const isShared = facts.sharedMarkError === "ENODATA";
  if (isShared || !isFault(facts.markError)) return fine("mark", "the root shows no unfinished job");
  return note(
    "mark",
    `the root cannot hold one (${facts.markError}), so it goes to the state directory and stays on this node`,
    "after an interrupted job, prepare the volume on any other node with --policy always --modes keep-private",
  );
}

/** prjquota is advised only where it spares a walk: on a part of XFS or ext4. */
async function quota(root: Root): Promise<Finding> {
  const {
    counting,
    enforcing,
    problem = "",
    remedy = "run as root, or allow the call",
  } = await quotaSupport(root);
  if (counting && enforcing) return fine("quota", "project quotas are counted and enforced");
  if (counting) return note("quota", problem, `only if you want limits: ${remedy}`);
  if ("usage" in readStatfsUsage(root)) {
    return fine("quota", "not needed: a whole filesystem's usage comes from its own counters");
  }
  const { fsType, mountPoint } = root.mount;
  const detail = `${problem}, so usage needs a walk`;
  if (fsType !== "xfs" && fsType !== "ext4") {
    return note("quota", detail, "nothing, unless that is too slow; then move the volume to XFS or ext4");
  }
  const isOff = problem.includes("quotas are off");
  const onRoot = isOff && mountPoint === "/" ? stepsForRootFilesystem[fsType] : undefined;
  return note("quota", detail, onRoot ?? remedy);
}

/** It cannot be unmounted. */
const stepsForRootFilesystem: Record<string, string> = {
  xfs: "add rootflags=prjquota to the kernel's command line, and reboot",
  ext4: "from a rescue system, run tune2fs -O project,quota on its device; then add prjquota to its line in /etc/fstab",
};

function allowed(path: string, { allowedPaths }: Config): Finding {
  try {
    allowPaths(allowedPaths).admit(path);
    return fine("allowed-paths", "the config lets the daemon work here");
  } catch (error) {
    return note("allowed-paths", ...detailAndRemedy(error));
  }
}
