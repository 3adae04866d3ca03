"""Recognisers add facts about a tracked object, beyond the detector's label: a face, a plate, a fall.

Each is one module here, and `CameraPipeline._run_recognisers` calls it. `views` keeps the best crops of each
object in `Tracklet.views`, as input for recognisers. `crop_classifier` is the example to copy: a protocol for
the model, which the caller supplies, and a class that decides when to run that model and stores the result on
the tracklet. A recogniser of sounds belongs here too, though no audio reaches the pipeline yet.
"""
