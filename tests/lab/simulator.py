"""The Franka's simulator with two cubes, a pad and two cameras: `python -m lab.simulator FOLDER [MARKER.png]`."""

import sys
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pinocchio

from franka.simulator import LOG_EVERY, Rig, serve
from lab import table

MARKER_HALF_M = 0.048


def numbers(*values):
    return " ".join(map(str, np.hstack(values)))


class Lab(Rig):
    def __init__(self, folder, marker=None):
        self.marker = marker
        super().__init__()
        ET.ElementTree(self.sim.scene).write(Path(folder, table.SCENE_FILE))
        self.positions = np.memmap(Path(folder, table.POSITIONS_FILE), float, "w+", shape=1 + self.sim.model.nq)
        self.publish()

    def furnish(self):
        world, hand = self.sim.worldbody, self.sim.worldbody.find(".//body[@name='robot0_hand']")
        self.lighten()
        for place, name in enumerate(table.CUBES):
            self.add_cube(name, f"2 {place} 0.02").set("rgba", "0.9 0.15 0.1 1")
        seen_only = {"type": "box", "contype": "0", "conaffinity": "0", "mass": "0"}
        size = numbers([table.PAD_HALF_M] * 2, 0.001)
        ET.SubElement(world, "geom", seen_only, pos=numbers(table.PAD_M), size=size, rgba="0.1 0.7 0.2 1")
        right, down, _ = table.camera_axes().T
        eye = {"pos": numbers(table.EYE_M), "xyaxes": numbers(right, -down), "fovy": str(table.FOVY_DEG)}
        ET.SubElement(world, "camera", eye, name="agent_view")
        ET.SubElement(hand, "camera", name="wrist_view", pos="0.06 0 0.03", xyaxes="0 1 0 0.9 0 0.42", fovy="75")
        if self.marker:
            assets = self.sim.scene.find("asset")
            ET.SubElement(assets, "texture", name="marker", type="2d", file=self.marker)
            ET.SubElement(assets, "material", name="marker", texture="marker", emission="0.5", specular="0")
            card = {"pos": "0.09 0 0.02", "xyaxes": "0 -1 0 -0.57 0 -0.82", "material": "marker"}
            ET.SubElement(hand, "geom", seen_only | card, size=numbers([MARKER_HALF_M] * 2, 0.0005))

    def lighten(self):
        """A CPU cannot draw the arm's fine meshes in real time, so the cameras see its collision shapes."""
        scene = self.sim.scene
        for body in scene.iter("body"):
            for geom in body.findall("geom[@class='visual']"):
                body.remove(geom)
        assets, used = scene.find("asset"), {geom.get("mesh") for geom in scene.iter("geom")}
        for mesh in assets.findall("mesh"):
            if mesh.get("name", Path(mesh.get("file")).stem) not in used:
                assets.remove(mesh)
        scene.find(".//default[@class='collision']/geom").attrib |= {"group": "2", "rgba": "0.9 0.9 0.9 1"}
        scene.find("visual/quality").attrib |= {"shadowsize": "0", "offsamples": "0"}
        ground = scene.find(".//geom[@name='ground']")
        del ground.attrib["material"]
        ground.attrib |= {"rgba": "0.45 0.42 0.38 1", "size": "2 2 2"}

    def lay_out(self, cubes_m):
        for name, position_m in zip(table.CUBES, cubes_m, strict=True):
            joint = self.sim.data.joint(name)
            joint.qpos[:], joint.qvel[:] = [*position_m, 1, 0, 0, 0], 0

    def look(self):
        """The hand's xyz and xyzw, the fingers' width, and the cubes' positions."""
        hand = pinocchio.SE3ToXYZQUAT(self.robot.kinematics(self.robot.inner_state.q)).tolist()
        return hand, self.robot.hand_width, [self.sim.data.joint(name).qpos[:3].tolist() for name in table.CUBES]

    def publish(self):
        self.positions[:] = np.append(time.monotonic(), self.sim.data.qpos)

    def step(self):
        super().step()
        if self.steps % LOG_EVERY == 0:
            self.publish()


if __name__ == "__main__":
    serve(Lab(*sys.argv[1:]))
