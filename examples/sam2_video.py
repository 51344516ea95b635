"""SAM 2 follows a cup through a video, from one click. Needs the eval extra."""

import torch
from skimage.data import coffee
from transformers import Sam2VideoInferenceSession, Sam2VideoModel

import attn8


def panning_video(frames):
    """A camera that moves over a photograph: [frames, 3, 1024, 1024], normalised for SAM 2."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    photo = ((torch.tensor(coffee()) / 255 - mean) / deviation).permute(2, 0, 1)
    crops = torch.stack([photo[:, :, 60 + 5 * i : 460 + 5 * i] for i in range(frames)])
    return torch.nn.functional.interpolate(crops, size=1024, mode="bicubic")


def track(model, video, click=(580.0, 200.0)):
    """Yields each frame's mask."""
    session = Sam2VideoInferenceSession(
        video, video_height=1024, video_width=1024, dtype=video.dtype
    )
    prompt = {"point_coords": torch.tensor([[[click]]]), "point_labels": torch.tensor([[[1]]])}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, prompt)
    session.obj_with_new_inputs = [1]
    for frame in range(len(video)):
        yield model(session, frame_idx=frame).pred_masks > 0


def load():
    return Sam2VideoModel.from_pretrained("facebook/sam2.1-hiera-tiny", dtype=torch.float32)


if __name__ == "__main__":
    model = attn8.apply(load(), linear=True, tolerance=0.03)
    with torch.no_grad():
        for frame, mask in enumerate(track(model, panning_video(8))):
            print(f"frame {frame}: the cup covers {mask.float().mean():.1%}")
    print(attn8.stats(model))
