import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { type Driver, isMounted } from "./driver.ts";

const run = promisify(execFile);

/** Makes the driver mount each volume once, at its stage, and bind the targets to that. */
export function makeStaging(driver: Driver): void {
  const { handlers } = driver;
  const { publish } = handlers;
  driver.capabilities.push(1);
  handlers.stage = ({ volumeId, stagingTargetPath }) => publish({ volumeId, targetPath: stagingTargetPath });
  handlers.publish = ({ stagingTargetPath, targetPath }) =>
    publish({ volumeId: stagingTargetPath, targetPath });
  handlers.unstage = async ({ path }) => {
    if (await isMounted(path)) await run("umount", ["-c", path]);
  };
}
