// etcd and kube-apiserver on loopback. The node gets what a real one has: a client certificate, the Node
// authorizer and NodeRestriction.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { openSync, readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { CoreV1Api, KubeConfig, StorageV1Api } from "@kubernetes/client-node";
import { stringify } from "yaml";
import { shell } from "../support/run.ts";
import type { Scratch } from "../support/scratch.ts";
import { eventually } from "./eventually.ts";

export const nodeName = "guest";
/**
 * Exists only inside QEMU's own network, which relays it to loopback. As the first of the range, it is
 * also the address of the `kubernetes` Service, so pods reach the API server with no kube-proxy.
 */
export const addressInGuest = "10.0.2.97";
const serviceRange = "10.0.2.96/28";

export interface ControlPlane {
  port: number;
  core: CoreV1Api;
  storage: StorageV1Api;
  /** The text of the kubeconfig for the kubelet of this node. */
  kubeconfigOf(node: string): string;
  /** A file, for programs on the host. */
  adminKubeconfig: string;
  ready: Promise<unknown>;
}

export async function freePorts(count: number): Promise<number[]> {
  const servers = Array.from({ length: count }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const ports = servers.map((server) => (server.address() as AddressInfo).port);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return ports;
}

const signing = `
  new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
  signed() { $new -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -keyout $1.key -out $1.crt "\${@:2}"; }`;
const makeCertificates = `${signing}
  $new -subj /CN=test-ca -keyout ca.key -out ca.crt
  signed server -subj /CN=apiserver -addext subjectAltName=IP:127.0.0.1,IP:${addressInGuest}
  signed admin -subj /O=system:masters/CN=admin`;

/** With `controllers`, DaemonSets and service accounts work too. */
export async function startControlPlane(
  scratch: Scratch,
  programs: string,
  { controllers = false, apiServerFlags = {} } = {},
): Promise<ControlPlane> {
  const home = scratch.dir();
  shell(home, `chmod 700 .; ${makeCertificates}`);
  const [port = 0, etcdPort, peerPort] = await freePorts(3);
  const etcd = `http://127.0.0.1:${etcdPort}`;

  function start(program: string, flags: Record<string, string | number>): void {
    const log = openSync(join(home, `${program}.log`), "w");
    const args = Object.entries(flags).map(([flag, value]) => `--${flag}=${value}`);
    const child = spawn("setpriv", ["--pdeathsig", "KILL", join(programs, "bin", program), ...args], {
      cwd: home,
      stdio: ["ignore", log, log],
    });
    const exited = once(child, "exit");
    scratch.defer(() => {
      child.kill("SIGKILL");
      return exited;
    });
  }
  start("etcd", {
    "data-dir": "etcd",
    "listen-client-urls": etcd,
    "advertise-client-urls": etcd,
    "listen-peer-urls": `http://127.0.0.1:${peerPort}`,
  });
  start("kube-apiserver", {
    "etcd-servers": etcd,
    "bind-address": "127.0.0.1",
    "advertise-address": "127.0.0.1",
    "secure-port": port,
    "endpoint-reconciler-type": "none",
    "service-cluster-ip-range": serviceRange,
    "tls-cert-file": "server.crt",
    "tls-private-key-file": "server.key",
    "client-ca-file": "ca.crt",
    "authorization-mode": "Node,RBAC",
    "service-account-issuer": "test",
    "service-account-key-file": "server.crt",
    "service-account-signing-key-file": "server.key",
    "enable-admission-plugins": "NodeRestriction",
    "allow-privileged": "true",
    // These need controllers.
    "disable-admission-plugins": controllers
      ? ""
      : "ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition",
    ...apiServerFlags,
  });

  function kubeconfig(user: string, address: string): string {
    const data = (file: string) => readFileSync(join(home, file), "base64");
    const cluster = { server: `https://${address}:${port}`, "certificate-authority-data": data("ca.crt") };
    const keys = { "client-certificate-data": data(`${user}.crt`), "client-key-data": data(`${user}.key`) };
    return stringify({
      apiVersion: "v1",
      kind: "Config",
      "current-context": "test",
      contexts: [{ name: "test", context: { cluster: "test", user } }],
      clusters: [{ name: "test", cluster }],
      users: [{ name: user, user: keys }],
    });
  }
  const adminKubeconfig = join(home, "admin.kubeconfig");
  writeFileSync(adminKubeconfig, kubeconfig("admin", "127.0.0.1"), { mode: 0o600 });
  const admin = new KubeConfig();
  admin.loadFromFile(adminKubeconfig);
  const core = admin.makeApiClient(CoreV1Api);
  const ready = eventually("the API server is up", () => core.readNamespace({ name: "default" }), {
    timeoutMs: 120_000,
  }).catch(() => {
    throw new Error(`the API server did not start:\n${shell(home, "tail -n 20 *.log")}`);
  });
  function startControllers(): void {
    const flags = { kubeconfig: adminKubeconfig, "leader-elect": "false", "secure-port": 0 };
    start("kube-scheduler", flags);
    start("kube-controller-manager", {
      ...flags,
      // Tests bind their own claims.
      controllers: "*,-persistentvolume-binder-controller",
      "root-ca-file": "ca.crt",
      // An emulated node on a busy host may be silent for long.
      "node-monitor-grace-period": "1h",
    });
  }
  const storage = admin.makeApiClient(StorageV1Api);
  return {
    port,
    core,
    storage,
    ready: controllers ? ready.then(startControllers) : ready,
    adminKubeconfig,
    kubeconfigOf(node) {
      shell(home, `${signing}; signed node -subj /O=system:nodes/CN=system:node:${node}`);
      return kubeconfig("node", addressInGuest);
    },
  };
}
