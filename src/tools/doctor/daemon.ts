import { accessSync, constants, existsSync, statfsSync } from "node:fs";
import { dirname } from "node:path";
import { version } from "../../package.ts";
import { callDaemon } from "../../platform/client/http.ts";
import { type ConfigFlags, loadConfig } from "../../platform/config/load.ts";
import { type Config, defaultConfigFile } from "../../platform/config/schema.ts";
import type { Health } from "../../platform/schema/http.ts";
import { errnoOf, messageOf } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { detailAndRemedy, type Finding, fail, fine, patienceSeconds, warn } from "./finding.ts";

export async function examineConfig(flags: ConfigFlags): Promise<{ finding: Finding; config?: Config }> {
  const file = flags.config ?? defaultConfigFile;
  try {
    const config = await loadConfig(flags);
    const detail = existsSync(file)
      ? `${quote(file)} is valid`
      : `${quote(file)} is absent, so the defaults apply`;
    return { config, finding: fine("config", detail) };
  } catch (error) {
    return { finding: fail("config", messageOf(error), "mend it; `volready serve --check` tests it again") };
  }
}

export function examineStateDir(stateDir: string): Finding {
  let existing = stateDir;
  while (!existsSync(existing)) existing = dirname(existing);
  const remedy = "run as root, or name a writable one with --state-dir";
  try {
    accessSync(existing, constants.W_OK | constants.X_OK);
    const { blocks, bavail } = statfsSync(existing);
    if (blocks > 0 && bavail === 0)
      return warn("state-dir", `${quote(stateDir)} is on a full disk`, "free some space");
  } catch (error) {
    return warn("state-dir", `${quote(stateDir)} cannot be written (${errnoOf(error)})`, remedy);
  }
  return fine("state-dir", `${quote(stateDir)} ${existing === stateDir ? "is writable" : "can be created"}`);
}

export async function examineDaemon(socket: string): Promise<Finding> {
  const signal = AbortSignal.timeout(patienceSeconds * 1000);
  try {
    const health = await callDaemon<Health>(socket, "GET", "/healthz", { signal });
    const detail = `version ${escapeName(`${health.version}`)} answers at ${quote(socket)}`;
    if (health.version === version) return fine("daemon", detail);
    return warn("daemon", `${detail}, but this command is ${version}`, "systemctl restart volready");
  } catch (error) {
    if (signal.aborted) {
      return fail(
        "daemon",
        `${quote(socket)} gave no answer in ${patienceSeconds} s`,
        "systemctl restart volready",
      );
    }
    const [detail, remedy] = detailAndRemedy(error);
    return warn("daemon", detail, `${remedy}; prepare, check and usage need no daemon`);
  }
}
