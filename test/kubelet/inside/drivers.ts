// Runs in the guest. Serves the test driver twice, and registers each as node-driver-registrar would:
// one directly, and one by the path of volready's proxy.
import { existsSync, mkdirSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Driver } from "../../csi/driver.ts";

async function serve(name: string, registeredSocket: string): Promise<void> {
  const directory = `/var/lib/kubelet/plugins/${name}`;
  mkdirSync(directory, { recursive: true });
  await new Driver().listen(`${directory}/csi.sock`);

  const registrar = new Driver();
  const endpoint = `${directory}/${registeredSocket}`;
  registrar.handlers.pluginInfo = () => ({ type: "CSIPlugin", name, endpoint, versions: ["1.0.0"] });
  registrar.handlers.registered = () => ({});
  // kubelet does not retry a registration that failed. The real registrar then exits, and is started again.
  while (!existsSync(endpoint)) await sleep(1000);
  await registrar.listen(`/var/lib/kubelet/plugins_registry/${name}.sock`);
}

mkdirSync("/var/lib/kubelet/plugins_registry", { recursive: true });
void serve("direct.csi.test", "csi.sock");
void serve("proxied.csi.test", "volready.sock");
