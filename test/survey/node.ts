// kubelet's directories, as it leaves them for a published CSI volume.
import { randomUUID } from "node:crypto";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";

/** Returns the target, an empty directory. */
export function publish(
  kubeletDir: string,
  volume: string,
  { podUid = randomUUID(), driver = "disk.csi.example.com" } = {},
): string {
  const directory = join(kubeletDir, "pods", podUid, "volumes/kubernetes.io~csi", volume);
  mkdirSync(join(directory, "mount"), { recursive: true, mode: 0o755 });
  writeFileSync(join(directory, "vol_data.json"), JSON.stringify({ driverName: driver, specVolID: volume }));
  return join(directory, "mount");
}

/** Names a kubeconfig that does not exist, so that no real cluster is ever asked. */
export const surveyOf = (kubeletDir: string): string[] => [
  "survey",
  "--kubelet-dir",
  kubeletDir,
  "--kubeconfig",
  `${kubeletDir}/none`,
];
