// The habits of real drivers, as named profiles of the test driver.
import { execFile } from "node:child_process";
import { readdirSync, unlinkSync } from "node:fs";
import { chmod, rm, rmdir, stat, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { promisify } from "node:util";
import { status } from "@grpc/grpc-js";
import { type Driver, isMounted } from "./driver.ts";

export interface Profile {
  /** Whether it declares STAGE_UNSTAGE_VOLUME, so that kubelet stages. */
  declaresStaging?: boolean;
  /** Where NodeStage mounts the volume. Without it, each NodePublish mounts the volume at its target. */
  stagesAt?(stagingPath: string, volumeId: string): string;
  /** The mode that the root gets at each fresh mount. */
  rootMode?: number;
  /** NodeStage is refused without these. kubelet sends them with no other call. */
  stageSecrets?: Record<string, string>;
  wipesSocketDirectory?: boolean;
}

const atThePath = { declaresStaging: true, stagesAt: (stagingPath: string) => stagingPath };

export const profiles = {
  /** As EBS, GCE PD and Azure Disk do. */
  "stages at the path": atThePath,
  /** As Ceph RBD does, at STAGING/VOLUME_ID. Our IDs are paths, so the last part of one stands for it. */
  "stages below the path": {
    declaresStaging: true,
    stagesAt: (stagingPath, volumeId) => join(stagingPath, basename(volumeId)),
  },
  /** As Trident does. */
  "declares staging but mounts at the target": { declaresStaging: true },
  /** As LINSTOR and Hetzner's driver do. */
  "does not stage": {},
  /** As TopoLVM does. */
  "resets the root's mode": { rootMode: 0o2777 },
  /** As Longhorn does for an encrypted volume. */
  "needs secrets to stage": { ...atThePath, stageSecrets: { passphrase: "open-sesame" } },
  /** As Longhorn does when it stops. */
  "wipes its socket directory": { ...atThePath, wipesSocketDirectory: true },
} satisfies Record<string, Profile>;

export type ProfileName = keyof typeof profiles;
export const profileNames = Object.keys(profiles) as ProfileName[];

const stageUnstageVolume = 1;
/** A driver that does not mount on the staging path keeps its own notes there. */
const notesFile = "attachment.json";

/** Gives a new driver the habits of a profile. */
export function behaveAs(driver: Driver, name: ProfileName): Profile {
  const profile: Profile = profiles[name];
  const { declaresStaging, stagesAt, rootMode, stageSecrets = {} } = profile;
  const { handlers } = driver;
  const { publish: bind } = handlers;

  async function mountVolume(volumeId: string, targetPath: string): Promise<void> {
    if (await isMounted(targetPath)) return;
    await bind({ volumeId, targetPath });
    if (rootMode !== undefined && ((await stat(targetPath)).mode & 0o7777) !== rootMode)
      await chmod(targetPath, rootMode);
  }

  handlers.publish = ({ volumeId, stagingTargetPath, targetPath }) =>
    stagesAt
      ? bind({ volumeId: stagesAt(stagingTargetPath, volumeId), targetPath })
      : mountVolume(volumeId, targetPath);

  if (declaresStaging) {
    driver.capabilities.push(stageUnstageVolume);
    handlers.stage = async ({ volumeId, stagingTargetPath, secrets }) => {
      const missing = Object.keys(stageSecrets).find((key) => secrets[key] !== stageSecrets[key]);
      if (missing) throw { code: status.INVALID_ARGUMENT, details: `the secret ${missing} is missing` };
      const point = stagesAt?.(stagingTargetPath, volumeId);
      if (point) await mountVolume(volumeId, point);
      if (point !== stagingTargetPath) await writeFile(join(stagingTargetPath, notesFile), "{}");
    };
    handlers.unstage = async ({ volumeId, path }) => {
      const point = stagesAt?.(path, volumeId);
      if (point && (await isMounted(point))) await promisify(execFile)("umount", ["-c", point]);
      if (point === path) return;
      if (point) await rmdir(point).catch(() => {});
      await rm(join(path, notesFile), { force: true });
    };
  }

  if (profile.wipesSocketDirectory) {
    driver.afterStop = (socket) => {
      const entries = readdirSync(dirname(socket), { withFileTypes: true });
      // A test's other files may share the directory. A real driver's holds only sockets and links to them.
      for (const entry of entries.filter((each) => each.isSocket() || each.isSymbolicLink()))
        unlinkSync(join(dirname(socket), entry.name));
    };
  }
  return profile;
}
