import { once } from "node:events";
import { copyFileSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { hostname } from "node:os";
import { dirname, join } from "node:path";
import { beforeAll, beforeEach, describe, expect, it, onTestFinished, vi } from "vitest";
import { connectCluster } from "../../src/platform/kubernetes/cluster.ts";
import { proxyFromEnvironment } from "../../src/platform/kubernetes/https-proxy.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { type ApiServer, startApiServer } from "./api-server.ts";

const scratch = useScratch();
const patient = () => AbortSignal.timeout(60_000);

it.each([
  ["https://api.example", "", true],
  ["https://127.0.0.1:6444", "", false],
  ["https://localhost", "", false],
  ["https://[::1]", "", false],
  ["https://10.96.0.1", "example, 10.96.0.0/12", false],
  ["https://10.1.0.1", "10.96.0.0/12,10.0.0.0/99,fd00::/8", true],
  ["https://[fd00::1]", "fd00::/8", false],
  ["https://10.1.0.1:6443", "10.1.0.1:6443", false],
  ["https://10.1.0.1", "10.1.0.1:6443", true],
  ["https://api.example", "EXAMPLE", false],
  ["https://api.example", "*.example", false],
  ["https://api.example", "ample,.api.example", true],
  ["https://api.example", "*", false],
])("%s with NO_PROXY=%s goes through the proxy: %s", (server, NO_PROXY, proxied) => {
  const proxy = proxyFromEnvironment(new URL(server), { https_proxy: "proxy:3128", NO_PROXY });
  expect(proxy).toBe(proxied ? "http://proxy:3128" : undefined);
});

describeWith([program("openssl")], "the API server's client", () => {
  let api: ApiServer;
  let logged: object[];
  beforeAll(async () => {
    api = await startApiServer(scratch());
  });
  beforeEach(() => {
    api.reset();
    logged = [];
  });

  /** Well-known paths lie under a scratch root, so this machine's own credentials are never found. */
  function open(config, env = {}, root = scratch().dir()) {
    const log = { warn: (fields, message) => logged.push({ ...fields, message }) };
    const cluster = connectCluster({ kubeletDir: `${root}/kubelet`, ...config }, log, {
      env: { PATH: process.env.PATH, ...env },
      root,
    });
    onTestFinished(() => cluster.close());
    return cluster;
  }
  const using = (kubeconfig, env?) => open({ kubernetes: { kubeconfig, nodeName: "node-one" } }, env);
  const readsAPod = async (cluster, nodeName = "node-one") => {
    const { uid, name } = api.addPod({ nodeName });
    expect((await cluster.pods.read({ uid }, patient())).name).toBe(name);
  };
  const base64 = (name) => Buffer.from(api.pem(name)).toString("base64");
  const nodeOne = () => ({
    "client-certificate-data": base64("one.crt"),
    "client-key-data": base64("one.key"),
  });
  function place(path) {
    mkdirSync(dirname(path), { recursive: true });
    return path;
  }

  describe("a kubeconfig", () => {
    it("may trust only an intermediate CA", () =>
      readsAPod(using(api.kubeconfig(undefined, { "certificate-authority-data": base64("ca.crt") }))));

    it("may give the name to expect of the server", () =>
      readsAPod(using(api.kubeconfig(undefined, { "tls-server-name": "api.test" }))));

    it.each([
      ["of another CA", { "certificate-authority": "one.crt" }],
      ["for another name", { "tls-server-name": "other.test" }],
    ])("sends no token to a server with a certificate %s", async (_, cluster) => {
      await expect(using(api.kubeconfig(undefined, cluster)).probe(patient())).rejects.toThrow(/CERT/);
      expect(api.requests).toEqual([]);
    });

    it("follows a tokenFile as it rotates", async () => {
      const cluster = using(api.kubeconfig({ tokenFile: "token" }));
      for (const token of ["first", "second"]) {
        api.users = { [token]: "someone" };
        writeFileSync(join(api.directory, "token"), `${token}\n`);
        await readsAPod(cluster);
      }
    });

    it("follows a certificate as it rotates, in one file with its key", async () => {
      const cluster = using(api.kubeconfig({ "client-certificate": "now.pem", "client-key": "now.pem" }));
      for (const node of ["one", "two"]) {
        copyFileSync(join(api.directory, `${node}.pem`), join(api.directory, "now.pem"));
        await cluster.probe(patient());
      }
      expect(api.requests.map(({ user }) => user)).toEqual(["system:node:node-one", "system:node:node-two"]);
    });

    it.each(["HTTPS_PROXY", "proxy-url"])("goes through %s", async (form) => {
      const asked = [];
      const proxy = createServer().on("connect", ({ url, headers }, socket) => {
        asked.push([url, headers["proxy-authorization"]]);
        const server = connect(api.port, "127.0.0.1", () => socket.write("HTTP/1.1 200 OK\r\n\r\n"));
        for (const [from, to] of [
          [socket, server],
          [server, socket],
        ])
          from.on("error", () => to.destroy()).pipe(to);
      });
      await once(proxy.listen(0, "127.0.0.1"), "listening");
      onTestFinished(() => void proxy.close());
      const setting = { [form]: `http://me:secret@127.0.0.1:${proxy.address().port}` };
      await readsAPod(using(api.kubeconfig(nodeOne(), { server: "https://api.test", ...setting }), setting));
      expect(asked).toEqual([["api.test:443", `Basic ${btoa("me:secret")}`]]);
    });

    it.each([
      "kubelet/kubeconfig",
      "etc/kubernetes/kubelet.conf",
      "var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    ])("is found at %s once it appears, given only a driver's name", async (path) => {
      const root = scratch().dir();
      const cluster = open({ csi: [{ driver: "disk.example" }] }, {}, root);
      await expect(cluster.probe(patient())).rejects.toThrow(
        /no kubeconfig is at.*set kubernetes.kubeconfig/,
      );
      api.kubeconfig(nodeOne(), {}, place(join(root, path)));
      await readsAPod(cluster);
    });
  });

  describe("a credential plugin", () => {
    function plugin(script, exec = {}) {
      const home = scratch().dir();
      writeFileSync(place(`${home}/bin/plugin`), `#!/bin/sh\ncd ${home}; echo >> runs\n${script}`, {
        mode: 0o755,
      });
      const user = {
        exec: { apiVersion: "client.authentication.k8s.io/v1beta1", command: "./bin/plugin", ...exec },
      };
      return {
        cluster: using(api.kubeconfig(user, {}, `${home}/kubeconfig`)),
        read: (name) => (existsSync(`${home}/${name}`) ? readFileSync(`${home}/${name}`, "utf8") : ""),
      };
    }
    const prints = (status) => `cat <<END\n${JSON.stringify({ status })}\nEND`;

    it("runs once for a burst, and one list serves all the pods", async () => {
      const { cluster, read } = plugin(
        `echo "$1 $REGION $KUBERNETES_EXEC_INFO" > told; ${prints({ token: "hunter2" })}`,
        {
          args: ["get-token"],
          env: [{ name: "REGION", value: "north" }],
          provideClusterInfo: true,
        },
      );
      const pods = Array.from({ length: 110 }, () => api.addPod());
      const readAll = () => Promise.all(pods.map(({ uid }) => cluster.pods.read({ uid }, patient())));
      expect(await readAll()).toMatchObject(pods);
      await readAll();
      expect(api.requests).toHaveLength(1);
      await readsAPod(cluster);
      expect(read("runs")).toHaveLength(1);
      expect(read("told")).toMatch(/^get-token north .*v1beta1.*"interactive":false.*"server":"https:/);
    });

    it("runs again shortly before its token expires", async () => {
      const expiry = Date.now() + 3_600_000;
      const { cluster, read } = plugin(prints({ token: "hunter2", expirationTimestamp: new Date(expiry) }));
      vi.useFakeTimers({ toFake: ["Date"] });
      onTestFinished(() => void vi.useRealTimers());
      for (const [secondsLeft, runs] of [
        [3600, 1],
        [60, 1],
        [5, 2],
      ]) {
        vi.setSystemTime(expiry - secondsLeft * 1000);
        await cluster.probe(patient());
        expect(read("runs")).toHaveLength(runs);
      }
    });

    it("runs again, once, when its token is turned down", async () => {
      const { cluster, read } = plugin(prints({ token: "token$(wc -l < runs)" }));
      api.users = { token2: "someone" };
      await readsAPod(cluster);
      api.users = {};
      await expect(cluster.probe(patient())).rejects.toThrow(/answered 401/);
      expect(read("runs")).toHaveLength(3);
    });

    it("may give a certificate", () =>
      readsAPod(
        plugin(prints({ clientCertificateData: api.pem("one.crt"), clientKeyData: api.pem("one.key") }))
          .cluster,
      ));

    it.each(["the last caller leaves", "the daemon stops"])(
      "is killed with its children when %s",
      async (when) => {
        const { cluster, read } = plugin("trap '' TERM; sleep 600 & echo $$ $! > pids; wait");
        const caller = new AbortController();
        const failed = expect(cluster.probe(caller.signal)).rejects.toThrow(/did not answer in time/);
        const pids = (await until("the plugin hangs", () => read("pids").trim())).split(" ");
        const living = () => pids.filter((pid) => existsSync(`/proc/${pid}/exe`));
        expect(living()).toHaveLength(2);
        if (when === "the daemon stops") cluster.close();
        else caller.abort();
        await failed;
        await until("they are gone", () => living().length === 0);
      },
    );

    it.each([
      ["echo hunter2; echo hunter2 >&2; exit 3", {}, "ended with status 3"],
      ["echo hunter2", {}, "printed no ExecCredential"],
      ["yes hunter2", {}, "printed more than 1 MiB"],
      ["", { command: "./missing" }, "cannot be run (ENOENT)"],
    ])("that does %j fails with its cause, and not its output", async (script, exec, cause) => {
      const { message } = await plugin(script, exec)
        .cluster.probe(patient())
        .catch((error) => error);
      expect(message).toContain(cause);
      expect(message).not.toContain("hunter2");
    });
  });

  it("uses the service account in a pod, and the node that its token names", async () => {
    const root = scratch().dir();
    const account = `${root}/var/run/secrets/kubernetes.io/serviceaccount`;
    writeFileSync(place(`${account}/ca.crt`), api.pem("root.crt"));
    const env = { KUBERNETES_SERVICE_HOST: "127.0.0.1", KUBERNETES_SERVICE_PORT: String(api.port) };
    const cluster = open({ kubernetes: {} }, env, root);
    const claims = Buffer.from(JSON.stringify({ "kubernetes.io": { node: { name: "bound" } } })).toString(
      "base64url",
    );
    for (const token of [`e30.${claims}.first`, `e30.${claims}.second`]) {
      api.users = { [token]: "system:serviceaccount:volready:volready" };
      writeFileSync(`${account}/token`, token);
      await readsAPod(cluster, "bound");
    }
  });

  it.each([
    ["the config", "given", () => nodeOne(), { nodeName: "given" }, { NODE_NAME: "from-env" }],
    ["NODE_NAME", "from-env", () => nodeOne(), {}, { NODE_NAME: "from-env" }],
    ["kubelet's certificate", "node-one", () => nodeOne(), {}, {}],
    ["the user that a token stands for", "ip-10.internal", () => ({ token: "cloud" }), {}, {}],
    ["the host", hostname().toLowerCase(), () => ({ token: "hunter2" }), {}, {}],
  ])("takes the node's name from %s", async (_, name, user, config, env) => {
    api.users.cloud = "system:node:ip-10.internal";
    await readsAPod(open({ kubernetes: { kubeconfig: api.kubeconfig(user()), ...config } }, env), name);
  });

  it("takes the host's name where the server will not say who asks", async () => {
    api.fault = (url) => (url.endsWith("/selfsubjectreviews") ? 405 : undefined);
    await readsAPod(open({ kubernetes: { kubeconfig: api.kubeconfig() } }, {}), hostname().toLowerCase());
  });

  it("does not fail one caller because another gave up", async () => {
    const cluster = using(api.kubeconfig());
    const { uid } = api.addPod();
    const hasty = new AbortController();
    const reads = [hasty.signal, patient()].map((signal) => cluster.pods.read({ uid }, signal));
    hasty.abort();
    expect((await Promise.allSettled(reads)).map(({ status }) => status)).toEqual(["rejected", "fulfilled"]);
  });

  it("shares its lists among pods that are not there", async () => {
    const cluster = using(api.kubeconfig());
    const reads = Array.from({ length: 50 }, (_, at) => cluster.pods.read({ uid: `gone-${at}` }, patient()));
    for (const { reason } of await Promise.allSettled(reads)) expect(reason.message).toMatch(/has no pod/);
    expect(api.lists().length).toBeLessThanOrEqual(3);
  });

  it("reads a driver's fsGroupPolicy, with kubelet's default, and never guesses", async () => {
    const cluster = using(api.kubeconfig());
    api.objects.set("/apis/storage.k8s.io/v1/csidrivers/known", { spec: { fsGroupPolicy: "File" } });
    expect(await cluster.fsGroupPolicyOf("known", patient())).toBe("File");
    expect(await cluster.fsGroupPolicyOf("other", patient())).toBe("ReadWriteOnceWithFSType");
    api.fault = () => 403;
    await expect(cluster.fsGroupPolicyOf("known", patient())).rejects.toThrow('403 for CSIDriver "known"');
  });

  describe("events", () => {
    it("name the pod and the node", async () => {
      const pod = api.addPod({}, "shop");
      using(api.kubeconfig()).podEvents.post(pod, "Warning", "Failed", "x".repeat(5000));
      expect(await until("it arrives", () => api.events[0])).toMatchObject({
        path: "/api/v1/namespaces/shop/events",
        metadata: { namespace: "shop", name: expect.stringContaining(pod.name) },
        involvedObject: { kind: "Pod", ...pod },
        source: { component: "volready", host: "node-one" },
        type: "Warning",
        reason: "Failed",
        message: "x".repeat(1024),
      });
    });

    it("are not repeated, and a flood of good news does not crowd out a warning", async () => {
      const { podEvents } = using(api.kubeconfig());
      const pod = api.addPod();
      for (let at = 0; at < 1000; at++) podEvents.post(pod, "Normal", "Done", `volume ${at >> 1}`);
      podEvents.post(pod, "Warning", "Failed", "last");
      await until("the warning arrives", () => api.events.at(-1)?.type === "Warning");
      expect(api.events.map(({ message }) => message)).toEqual([
        ...Array.from({ length: 25 }, (_, at) => `volume ${at}`),
        "last",
      ]);
    });

    it("that are refused are logged once", async () => {
      api.fault = () => 403;
      const { podEvents } = using(api.kubeconfig());
      for (const message of ["a", "b", "c"]) podEvents.post(api.addPod(), "Normal", "Done", message);
      await until("all were tried", () => api.requests.length === 3);
      expect(logged).toMatchObject([{ cause: expect.stringContaining("answered 403") }]);
    });
  });
});
