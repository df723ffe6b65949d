// Runs in the guest. A CSI driver that stages: a volume's ID is a block device, which it mounts once and binds
// for each pod. It is served under two names, so that volready can attach to one.
// The disks named `below` and `unstaged` are mounted where Ceph RBD and Trident would mount them.
import { execFile } from "node:child_process";
import { mkdirSync, readFileSync, rmdirSync } from "node:fs";
import { basename } from "node:path";
import { promisify } from "node:util";
import { status } from "@grpc/grpc-js";
import protobuf from "protobufjs";
import { Driver } from "../../csi/driver.ts";
import { type Profile, profiles } from "../../csi/profiles.ts";
import { asIs, type Message } from "../../csi/protocol.ts";

const run = promisify(execFile);
const isMounted = (path: string): boolean => readFileSync("/proc/self/mounts", "utf8").includes(` ${path} `);

const { root } = protobuf.parse(`
  syntax = "proto3";
  message NodeStageVolume { string volume_id = 1; string stage = 3; }
  message NodeUnstageVolume { string volume_id = 1; string stage = 2; }
  message NodePublishVolume { string volume_id = 1; string stage = 3; string target = 4; bool readonly = 6; }
`);

const habits: Record<string, Profile> = {
  below: profiles["stages below the path"],
  unstaged: profiles["declares staging but mounts at the target"],
};
const stagedAt = ({ volumeId, stage }: Message): string | undefined =>
  (habits[basename(volumeId)] ?? profiles["stages at the path"]).stagesAt?.(stage, volumeId);

const calls: Record<string, (request: Message) => Promise<void>> = {
  async NodeStageVolume({ volumeId, stage }) {
    const point = stagedAt({ volumeId, stage });
    if (!point || isMounted(point)) return;
    if (point !== stage) mkdirSync(point, { recursive: true });
    await run("mount", [volumeId, point]);
  },
  // Not lazy: it fails while anything holds the mount.
  async NodeUnstageVolume({ volumeId, stage }) {
    const point = stagedAt({ volumeId, stage });
    if (!point || !isMounted(point)) return;
    await run("umount", ["-c", point]);
    if (point !== stage) rmdirSync(point);
  },
  // Like real drivers, it does not check that the volume is still staged.
  async NodePublishVolume({ volumeId, stage, target, readonly }) {
    mkdirSync(target, { recursive: true });
    if (isMounted(target)) return;
    const point = stagedAt({ volumeId, stage });
    await run("mount", point ? ["-o", readonly ? "bind,ro" : "bind", point, target] : [volumeId, target]);
  },
};

async function serve(name: string): Promise<void> {
  const driver = new Driver();
  driver.capabilities = [1];
  for (const [method, handle] of Object.entries(calls)) {
    const path = `/csi.v1.Node/${method}`;
    const answer = ({ request }: Message, done: Message) =>
      handle(root.lookupType(method).decode(request)).then(
        () => done(null, Buffer.alloc(0)),
        (error) => done({ code: status.INTERNAL, details: error.message }),
      );
    driver.server.unregister(path);
    driver.server.register(path, answer, asIs, asIs, "unary");
  }
  const endpoint = `/var/lib/kubelet/plugins/${name}/csi.sock`;
  mkdirSync(`/var/lib/kubelet/plugins/${name}`, { recursive: true });
  await driver.listen(endpoint);

  const registrar = new Driver();
  registrar.handlers.pluginInfo = () => ({ type: "CSIPlugin", name, endpoint, versions: ["1.0.0"] });
  registrar.handlers.registered = () => ({});
  await registrar.listen(`/var/lib/kubelet/plugins_registry/${name}.sock`);
}

mkdirSync("/var/lib/kubelet/plugins_registry", { recursive: true });
void serve("direct.csi.test");
void serve("proxied.csi.test");
