// Runs in a pod, as one of two containers. `driver` mounts a block device at its stage, and `registrar` is its sidecar.
import { execFileSync } from "node:child_process";
import { existsSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Driver } from "../../csi/driver.ts";
import { behaveAs } from "../../csi/profiles.ts";
import { Sidecar, startRegistrar } from "../../csi/sidecars.ts";

const [role, name, nodeId] = process.argv.slice(2);
const endpoint = `/var/lib/kubelet/plugins/${name}/csi.sock`;

async function serve(): Promise<void> {
  const driver = new Driver();
  const { publish: bind } = driver.handlers;
  driver.handlers.info = () => ({ nodeId });
  driver.handlers.publish = ({ volumeId, targetPath }) =>
    volumeId.startsWith("/dev/")
      ? void execFileSync("mount", ["-t", "ext4", volumeId, targetPath])
      : bind({ volumeId, targetPath });
  behaveAs(driver, "stages at the path");
  // So the sidecar always meets an endpoint with no driver behind it.
  while (!existsSync("/shared/dialled")) await sleep(500);
  await driver.listen(endpoint);
}

async function untilRefused(sidecar: Sidecar): Promise<void> {
  while (sidecar.refusals === 0) await sleep(500);
}

async function register(): Promise<void> {
  const probe = new Sidecar(endpoint, 1000);
  await Promise.race([probe.started, untilRefused(probe)]);
  writeFileSync("/shared/dialled", "");
  await probe.started;
  await startRegistrar(name, endpoint, `/var/lib/kubelet/plugins_registry/${name}.sock`);
}

// A gRPC client that is still connecting does not keep Node alive.
setInterval(() => {}, 60_000);
void (role === "driver" ? serve() : register());
