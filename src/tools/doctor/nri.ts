import { stat } from "node:fs/promises";
import type { NriConfig } from "../../platform/config/nri.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { type Finding, fine, warn } from "./finding.ts";

const howToTurnOn =
  "turn NRI on, and restart the runtime. containerd 2 and CRI-O 1.30 have it on by default, but Talos only from 1.14. " +
  'For containerd 1.7, set `disable = false` under [plugins."io.containerd.nri.v1.nri"] in its config.toml; ' +
  "for an older CRI-O, `enable_nri = true` under [crio.nri]. If the runtime has another socket, set nri.socket";

/** It does not connect: the runtime takes on one plugin at a time, and logs an error for one that leaves. */
export async function examineNri({ socket }: NriConfig): Promise<Finding> {
  const problem = await stat(socket).then(
    (found) => !found.isSocket() && "is no socket",
    (error) => (errnoOf(error) === "ENOENT" ? "does not exist" : `cannot be reached (${errnoOf(error)})`),
  );
  if (!problem) return fine("nri", `the runtime's socket is at ${quote(socket)}`);
  return warn(
    "nri",
    `${quote(socket)} ${problem}, so volumes with no CSI driver are not served`,
    howToTurnOn,
  );
}
