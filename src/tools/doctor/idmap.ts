import { mapsMounts } from "../../adapters/csi/plan.ts";
import { callDaemon } from "../../platform/client/http.ts";
import type { Config } from "../../platform/config/schema.ts";
import { whyMountsCannotBeMapped } from "../../platform/tree/remount.ts";
import { detailAndRemedy, type Finding, fine, patienceSeconds, warn } from "./finding.ts";

/** The daemon's sandbox decides, so a running daemon's own word counts over what this process can do. */
export async function examineIdmap({ csi = [], socket, allowedPaths }: Config): Promise<Finding[]> {
  if (!csi.some(mapsMounts)) return [];
  const said = await callDaemon<{ problem?: string; remedy?: string }>(socket, "GET", "/v1/idmap", {
    patienceSeconds,
  }).catch(() => undefined);
  const ours = said ? undefined : await whyMountsCannotBeMapped(allowedPaths);
  const [problem, remedy = ""] = ours ? detailAndRemedy(ours) : [said?.problem, said?.remedy];
  if (problem) return [warn("idmap", `${problem}, so publishes walk`, remedy)];
  return [fine("idmap", `${said ? "the daemon" : "this process"} can map mounts`)];
}
