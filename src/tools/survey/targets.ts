// Finds the persistent volumes that kubelet has mounted, from its own directories. It touches no volume.
import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import * as z from "zod/mini";
import { errnoOf, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";

/** The kind of volume, by its field in a PersistentVolume. */
export type Source = "csi" | "local" | "nfs" | "hostPath";

export interface Target {
  path: string;
  source: Source;
  podUid: string;
  /** The name of the PersistentVolume, or of an inline volume. */
  volume: string;
  driver?: string;
}

/** A hostPath volume has no directory here: only its PersistentVolume tells where it is. */
const inTreePlugins = [
  ["local", "kubernetes.io~local-volume"],
  ["nfs", "kubernetes.io~nfs"],
] as const;

const volumeDataSchema = z.object({ driverName: z.string() });

/** A pod may go while it is being listed. */
function namesIn(directory: string): Promise<string[]> {
  return readdir(directory).catch((error: unknown) => {
    const errno = errnoOf(error);
    if (errno === "ENOENT" || errno === "ENOTDIR") return [];
    const isDenied = errno === "EACCES";
    throw new Refusal(
      isDenied ? "forbidden-path" : "unavailable",
      `cannot read ${quote(directory)} (${errno})`,
      {
        remedy: isDenied ? "run as root" : undefined,
      },
    );
  });
}

function driverOf(directory: string): Promise<string | undefined> {
  return readFile(join(directory, "vol_data.json"), "utf8")
    .then((text) => z.parse(volumeDataSchema, JSON.parse(text)).driverName)
    .catch(() => undefined);
}

export async function findTargets(kubeletDir: string): Promise<Target[]> {
  if (!(await namesIn(kubeletDir)).includes("pods")) {
    throw new Refusal("not-found", `${quote(kubeletDir)} has no directory "pods"`, {
      remedy: "run this on a node, and give kubelet's --root-dir as --kubelet-dir",
    });
  }
  const targets: Target[] = [];
  for (const podUid of await namesIn(join(kubeletDir, "pods"))) {
    const volumes = join(kubeletDir, "pods", podUid, "volumes");
    for (const [source, name] of inTreePlugins) {
      for (const volume of await namesIn(join(volumes, name))) {
        targets.push({ path: join(volumes, name, volume), source, podUid, volume });
      }
    }
    const plugin = join(volumes, "kubernetes.io~csi");
    for (const volume of await namesIn(plugin)) {
      const directory = join(plugin, volume);
      if (!(await namesIn(directory)).includes("mount")) continue;
      targets.push({
        path: join(directory, "mount"),
        source: "csi",
        podUid,
        volume,
        driver: await driverOf(directory),
      });
    }
  }
  return targets;
}

/** `kubectl debug node/NAME` shows the node's root at /host. */
export const nodeRootOf = (kubeletDir: string): string => (kubeletDir.startsWith("/host/") ? "/host" : "");
