import numpy as np
import pydicom
from pydicom import uid


def make_pixels(seed=0):
    """Return an asymmetric uint8 image that spans 0..255."""
    y, x = np.mgrid[:48, :40]
    pixels = 3 * y + 2 * x + np.random.default_rng(seed).integers(0, 20, y.shape)
    pixels[0, :2] = 0, 255
    return pixels.astype(np.uint8)


def save_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, bare=False, **fields):
    ds = pydicom.Dataset()
    ds.file_meta = pydicom.dataset.FileMetaDataset()
    ds.SOPClassUID, ds.Modality = uid.ComputedRadiographyImageStorage, "CR"
    if pixels is None:
        ds.SOPClassUID, ds.SOPInstanceUID, ds.Modality = uid.BasicTextSRStorage, uid.generate_uid(), "SR"
    else:
        ds.set_pixel_data(pixels, fields.pop("PhotometricInterpretation", "MONOCHROME2"), 8 * pixels.itemsize)
    ds.update(fields)
    ds.file_meta.TransferSyntaxUID = syntax
    if bare:  # no preamble and no file meta group
        del ds.file_meta
    ds.save_as(path, implicit_vr=True if bare else None, enforce_file_format=not bare)
    return path


def compress_dicom(path, syntax):
    """Re-encode in place with GDCM, which names the transfer syntax `syntax`."""
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    return path
