import { basename } from "node:path";
import { Guest, whyNoGuest } from "../guest/guest.ts";
import { buildRelease, canPack } from "../packages/release.ts";
import { program } from "../support/needs.ts";

export const needs = [() => whyNoGuest("systemd"), program("dpkg-deb"), canPack];

export const socket = "/run/volready/volready.sock";
export const podVolumes = "/var/lib/kubelet/pods/p/volumes/kubernetes.io~csi";

/** A worker node with systemd and SELinux enforcing, on which the .deb has just been installed. */
export async function bootNode(): Promise<{ guest: Guest; deb: string }> {
  const guest = await Guest.boot({ kind: "systemd", disks: [320, 64] });
  try {
    const deb = `/share/${basename(await buildRelease("deb", guest.share))}`;
    await guest.output(`dpkg --force-unsafe-io -i ${deb}`);
    return { guest, deb };
  } catch (error) {
    await guest.stop();
    throw error;
  }
}
