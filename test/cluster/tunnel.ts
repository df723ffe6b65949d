// Lets the API server read pods' logs from the guest's kubelet, by the egress proxy that managed clusters use.
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { freePorts } from "../kubelet/control-plane.ts";
import type { Scratch } from "../support/scratch.ts";

/** Gives the options for `TestNode.boot`. Whatever node the API server asks for, it reaches only `port` on loopback. */
export async function tunnelToKubelet(scratch: Scratch) {
  const [port] = await freePorts(1);
  const [udsName, file] = ["tunnel.sock", "egress.json"].map((name) => join(scratch.dir(), name));
  const tunnel = createServer().on("connect", (_, client) => {
    const kubelet = connect(port, "127.0.0.1", () => client.write("HTTP/1.1 200 OK\r\n\r\n"));
    client.on("error", () => kubelet.destroy()).pipe(kubelet);
    kubelet.on("error", () => client.destroy()).pipe(client);
  });
  await once(tunnel.listen(udsName), "listening");
  scratch.defer(() => tunnel.close());

  const connection = { proxyProtocol: "HTTPConnect", transport: { uds: { udsName } } };
  const config = {
    apiVersion: "apiserver.k8s.io/v1beta1",
    kind: "EgressSelectorConfiguration",
    egressSelections: [{ name: "cluster", connection }],
  };
  writeFileSync(file, JSON.stringify(config));
  return {
    port,
    nic: `,hostfwd=tcp:127.0.0.1:${port}-:10250`,
    apiServerFlags: { "egress-selector-config-file": file },
    kubeletFlags: "--address=0.0.0.0 --anonymous-auth=true",
  };
}
