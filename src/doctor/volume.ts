import { pathForDaemon } from "../client/http.ts";
import type { Config } from "../config/schema.ts";
import { quotaSupport } from "../quota/support.ts";
import { allowPaths } from "../services/allowed-paths.ts";
import { contextOf } from "../tree/mountinfo.ts";
import { Opener } from "../tree/opener.ts";
import type { Root } from "../tree/root.ts";
import { refuseSystemDirectory } from "../tree/system-dirs.ts";
import { readStatfsUsage } from "../usage/usage.ts";
import { within } from "../util/async.ts";
import { escapeName, quote } from "../util/escape.ts";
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
